import copy
import itertools
from functools import partial

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from noisebatch import advise
from noisebatch.errors import InputError
from noisebatch.optim import Muon


def pairs(scale=1.0):
    x = torch.randn(3000, 8)
    return TensorDataset(scale * x, scale * (x[:, :1] - 2 * x[:, 1:2] + 0.1 * torch.randn(3000, 1)))


def network():
    return nn.Sequential(
        nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.05), nn.Linear(32, 1)
    )


@pytest.mark.parametrize("scale", [1, 300])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, partial(torch.optim.SGD, momentum=0.9), Muon])
def test_the_advice_trains_well_whatever_the_units(kind, scale):
    model, data = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)), pairs(scale)
    advice = advise(model, nn.MSELoss(), data, kind, steps=400, max_batch=64)
    optimizer = kind(model if kind is Muon else model.parameters(), lr=advice.lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda t: min((t + 1) / 20, 1 - t / 400)
    )
    for x, y in itertools.islice(itertools.cycle(DataLoader(data, advice.batch)), 400):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        schedule.step()
    x, y = data.tensors
    assert nn.functional.mse_loss(model(x), y) < 0.01 * y.var()


def test_the_model_and_the_random_streams_are_left_as_they_were(tmp_path):
    model, data = network().eval(), pairs()
    before, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    advice = advise(model, nn.MSELoss(), data, epochs=3)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(stream, torch.get_rng_state())
    assert not model.training and all(p.grad is None for p in model.parameters())
    assert str(advice).startswith(f"batch {advice.batch} with lr {advice.lr:g}")
    assert (
        len(advice.plot(tmp_path / "advice.png").axes) == 2 and (tmp_path / "advice.png").exists()
    )


class Module(LightningModule):
    rates = []  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := nn.functional.mse_loss(self.network(batch["x"]), batch["y"]))
        return {"loss": loss}

    def train_dataloader(self):
        def collate(examples):
            return dict(zip("xy", map(torch.stack, zip(*examples, strict=True)), strict=True))

        return DataLoader(pairs(), 10, collate_fn=collate)

    def configure_optimizers(self):
        body, head = self.network[:-1].parameters(), self.network[-1].parameters()
        optimizer = torch.optim.Adam([{"params": body, "lr": 1e-4}, {"params": head}], 1e-3)
        optimizer.register_step_pre_hook(
            lambda own, *_: self.rates.append([group["lr"] for group in own.param_groups])
        )
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


def test_a_lightning_module_needs_only_a_budget(recwarn):
    advice = advise(Module(), epochs=3)
    assert advice.lr > 1e-3 and 16 <= advice.batch <= 32
    assert all(head == pytest.approx(10 * body) for body, head in Module.rates)
    assert not [each for each in recwarn if "log" in str(each.message)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 5}, "give one of"),
        ({"epochs": -1}, "epochs must be positive"),
        ({"dataset": iter([])}, "has a length"),
        ({"loss_fn": None}, "needs a loss_fn"),
        ({"loss_fn": nn.MSELoss(reduction="none")}, "one number"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "must make one"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(InputError, match=message):
        advise(network(), **{"loss_fn": nn.MSELoss(), "dataset": pairs(), "epochs": 1} | change)
