"""The callbacks for Hugging Face's Trainer, on a tiny GPT-2."""

import peft
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

from noisebatch.control import FixedController
from noisebatch.errors import InputError
from noisebatch.hf import AdaptiveBatch, NoiseMonitor

IDS = torch.randint(20, (256, 6), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": ids, "labels": ids} for ids in IDS]


class Reporter(transformers.TrainerCallback):
    def __init__(self, stop_at=None):
        self.logs, self.stop_at = [], stop_at

    def on_log(self, args, state, control, logs, **_):
        self.logs.append(dict(logs))

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.stop_at


def train(folder, *callbacks, lora=False, resume=None, **settings):
    AcceleratorState._reset_state(reset_partial_state=True)
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 20, "use_cache": False}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    if lora:
        config = peft.LoraConfig(
            fan_in_fan_out=True, init_lora_weights=False, task_type="CAUSAL_LM"
        )
        model = peft.get_peft_model(model, config)
    defaults = {"num_train_epochs": 1, "learning_rate": 1e-3, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, disable_tqdm=True, **defaults | settings
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=ROWS, callbacks=list(callbacks))
    trainer.train(resume)
    return trainer


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"gradient_accumulation_steps": 2}, 1e-5),
        ({"lora": True, "gradient_checkpointing": True}, 1e-5),
        ({"lora": True, "bf16": True}, 3e-3),
    ],
)
def test_a_monitor_logs_and_changes_nothing(tmp_path, settings, tolerance):
    settings |= {"max_steps": 4, "logging_steps": 2, "optim": "sgd", "learning_rate": 0.5}
    alone, monitor = train(tmp_path, **settings), NoiseMonitor(2)
    watched = train(tmp_path, reporter := Reporter(), monitor, **settings)
    weights = (each.model.state_dict() for each in (alone, watched))
    torch.testing.assert_close(*weights, atol=tolerance, rtol=0)
    assert not monitor.meter.unread
    for log in (reporter.logs[1], watched.state.log_history[1]):
        assert log["noise_scale"] == monitor.noise_scale
        assert log["grad_norm"] == pytest.approx(monitor.reading.grad_norm, rel=1e-2)


def test_a_resumed_job_goes_on_with_its_batch(tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 20, "num_train_epochs": 2}
    whole = train(tmp_path, first := AdaptiveBatch(C=1, micro_batch=2), **settings)
    resumed = train(
        tmp_path / "other",
        second := AdaptiveBatch(C=1, micro_batch=2),
        resume=str(tmp_path / "checkpoint-40"),
        **settings,
    )
    assert second.batch_size == first.batch_size > 8
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
    assert resumed.lr_scheduler.get_last_lr()[0] == 0


def test_a_stop_by_another_callback_loses_no_gradient(tmp_path):
    def pinned(size):
        return AdaptiveBatch(controller=FixedController(batch_size=size))

    settings = {"lr_scheduler_type": "constant", "logging_steps": 1}
    stopped = train(tmp_path, pinned(64), reporter := Reporter(stop_at=3), **settings)
    planned = train(tmp_path, pinned(24), max_steps=3, **settings)
    torch.testing.assert_close(stopped.model.state_dict(), planned.model.state_dict())
    assert "grad_norm" not in reporter.logs[0]
    assert reporter.logs[2]["batch_size"] == 24


def test_two_callbacks_are_refused(tmp_path):
    with pytest.raises(InputError, match="one of"):
        train(tmp_path, NoiseMonitor(), AdaptiveBatch())
