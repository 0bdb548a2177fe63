defaults:
  - /hydra/schema/Config@_here_
  - _self_
  - controller: variance
  - optimizer: sgd
  - schedule: constant
  - device: auto
  - model: cnn
  - data: digits
  - loss: auto
  - metric: auto
  - experiment: null
  - override hydra/job_logging: none

noise:
  micro_batch: 16
  engine: auto
  # Measure one step in this many. null: 16 with device.compile, 4 for controller=auto, and otherwise 1.
  every: null
  per_layer: false

# The rate if optimizer.lr is not given: auto finds it by pilots, and usual is optimizer.usual_lr.
default_lr: ${if_in:${data.name},digits cifar10 fashion_mnist,${if_in:${model.name},custom timm,auto,usual},auto}

# (l2 / 2) |w|^2 + l1 |w|_1 is added to the mean loss. Biases are left out.
penalty:
  l2: 0
  l1: 0

# The run ends at the first limit that it reaches. With none named, that is 300 steps, and for timm
# also 5 epochs. For a table it is 1,000 steps or, above 50,000 training rows, 10 epochs.
budget:
  steps: null
  samples: null
  epochs: null
  grad_evals: null
  seconds: null

checkpoint:
  every_steps: 100

evaluation:
  times: ${if_in:${data.name},table,40,10}
  # The most that a validation before the last reads. auto: as many as were trained on before the
  # first, and at least 512. all: every one.
  examples: auto

# The best weights are those with the best validation `loss`, or `metric` and then loss.
best_by: ${if_in:${data.name},table,metric,loss}
# End the run after this many validations without a new best.
patience: null
# What model.pt and the final figures use. auto: best with patience, a table or timm; else last.
final_weights: auto

# Parts of the model, by name or pattern, that keep their weights and stay in evaluation mode.
freeze: []
# Leave each module in the mode that it was built in, and not in training mode.
keep_modes: false

seed: 0
resume: null
# Start from this run's weights, with its settings as the defaults.
init_from: null
# Jobs that run side by side would draw over each other's bars.
progress_bar: ${if_in:${hydra:runtime.choices.hydra/launcher},basic,true,false}

hydra:
  # The run saves its own config, once it knows that the folder does not hold another run.
  output_subdir: null
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}_sweep
  callbacks:
    keep_earlier_sweep:
      _target_: noisebatch.config.sweeps.KeepEarlierSweep
  help:
    app_name: noisebatch.train
    template: |
      Train with a noise-controlled batch size.

        python -m noisebatch.train controller.C=100
        python -m noisebatch.train -m controller.C=4,16,100 seed=0,1,2
        python -m noisebatch.train resume=RUN_DIR

      Choose with group=option:

      $APP_CONFIG_GROUPS
      Set with key=value:

      $CONFIG
