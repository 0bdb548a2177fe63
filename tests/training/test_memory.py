"""Running out of memory shrinks the chunk, not the batch."""

import numpy as np
import own
import pytest
import torch
from support.runs import PLANE

COMMAND = f"{PLANE} controller.C=1000 budget.steps=12 device.precision=64"


@pytest.fixture
def scarce(monkeypatch):
    """The backward pass over more than 70 examples asks the real allocator for too much."""

    def forward(net, x):
        outputs = torch.nn.Sequential.forward(net, x)
        if len(x) > 70 and outputs.requires_grad:
            outputs.register_hook(lambda _: torch.empty(1 << 60, dtype=torch.uint8))
        return outputs

    return lambda: monkeypatch.setattr(own.Net, "forward", forward)


@pytest.mark.parametrize("optimizer", ["sgd", "svrg", "saga", "sam"])
def test_the_run_goes_on_as_it_would_have(train, scarce, optimizer):
    roomy = train(f"{COMMAND} optimizer={optimizer}")
    scarce()
    tight = train(f"{COMMAND} optimizer={optimizer}")
    assert max(tight.column("batch_size")) > 100
    for row, expected in zip(tight.rows, roomy.rows, strict=True):
        assert row | {"seconds": 0} == pytest.approx(expected | {"seconds": 0}, rel=1e-6)


def test_batch_norm_is_chunked_only_on_request(train, scarce):
    scarce()
    stopped = train(f"{COMMAND} +model.batch_norm=true", fails=True)
    assert "resume with device.chunk_size=" in stopped.stderr
    assert stopped.summary["status"] == "interrupted"
    resumed = train(f"resume={stopped.folder} device.chunk_size=64", folder=stopped.folder)
    assert resumed.column("step") == list(range(1, 13))


def test_memory_that_chunks_cannot_spare_is_one_line(train, monkeypatch):
    monkeypatch.setattr(
        "noisebatch.data.sources.digits.load_digits", lambda: np.empty(1 << 60, np.uint8)
    )
    [line] = train(fails=True).stderr.splitlines()
    assert "does not fit in memory" in line
