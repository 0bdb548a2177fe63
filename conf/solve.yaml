defaults:
  - /hydra/schema/Solve@_here_
  - _self_
  - override hydra/job_logging: none

data:
  path: ???
  test_path: null
  task: auto
  # Refuse a test file that seems to number its features otherwise than the training file.
  check_indices: true

model:
  bias: true

# (l2 / 2) |w|^2 + l1 |w|_1 is added to the mean loss. With neither set, l2 is 1 / examples.
penalty:
  l2: null
  l1: null

solver: auto
# The most that the duality gap may be at the end. For real targets, it is a share of their variance.
tol: 1e-8
max_iter: 1000

seed: 0
progress_bar: true

hydra:
  # The run saves its own config, once it knows that the folder does not hold another run.
  output_subdir: null
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}_solve
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}_solve_sweep
  callbacks:
    keep_earlier_sweep:
      _target_: noisebatch.config.sweeps.KeepEarlierSweep
  help:
    app_name: noisebatch.solve
    template: |
      Fit a linear model to a svmlight file: logistic for classes, least squares for real targets.

        python -m noisebatch.solve data.path=FILE
        python -m noisebatch.solve -m data.path=FILE solver=saga,svrg,katyusha penalty.l2=1e-6

      solver is auto, newton, saga, svrg, katyusha, sgd, gd or fista.
      data.task is auto, classification or regression.
      With neither penalty set, penalty.l2 is 1 / examples.

      Set with key=value:

      $CONFIG
