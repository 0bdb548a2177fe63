"""A model trains in training mode, but for its frozen parts."""

import own
import pytest
import torch

COMMAND = "data=custom data._target_=own.signs model=custom model._target_=own.Pretrained"


@pytest.mark.parametrize(
    ("settings", "batches", "body_learns"),
    [
        ("", (3, 3), True),
        ("freeze=[body]", (0, 3), False),
        ("freeze=[*.1]", (0, 3), True),
        ("+model.fixed=true", (0, 3), False),
        ("keep_modes=true", (0, 0), True),
    ],
)
def test_which_parts_train(train, settings, batches, body_learns):
    weights = train(f"{COMMAND} budget.steps=3 {settings}").weights
    assert tuple(weights[f"{n}.num_batches_tracked"] for n in ("body.1", "head.0")) == batches
    torch.manual_seed(0)
    assert torch.equal(weights["body.0.weight"], own.Pretrained().body[0].weight) != body_learns


def test_a_part_that_does_not_exist_is_refused(train):
    assert (
        "no part tail; at its top are body, head"
        in train(f"{COMMAND} freeze=[tail]", fails=True).stderr
    )
