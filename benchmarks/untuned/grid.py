"""The baselines: each optimizer's best batch, rate and weight decay, found on validation data."""

from typing import NamedTuple

from harness.tasks import UNMEASURED

BATCH_STEP, RATE_STEP = 2, 2.5


class Cell(NamedTuple):
    optimizer: str
    batch: int
    rate: float
    decay: float

    def __str__(self):
        words = f"optimizer={self.optimizer} optimizer.lr={self.rate:.3g} schedule=linear "
        words += f"optimizer.weight_decay={self.decay:g} controller=fixed "
        return words + f"controller.batch_size={self.batch} {UNMEASURED}"


class Lattice(NamedTuple):
    """Cells by whole steps from a start. The rate goes along with the batch, to this `power`."""

    start: Cell
    power: float
    decay_step: float

    def at(self, batch, rate, decay):
        """Two steps down, the decay is none. Nothing lies below that, or below a batch of one."""
        optimizer, first_batch, first_rate, first_decay = self.start
        growth = BATCH_STEP**batch
        if decay < -2 or first_batch * growth < 1:
            return None
        size, lr = int(first_batch * growth), first_rate * growth**self.power * RATE_STEP**rate
        return Cell(optimizer, size, lr, first_decay * self.decay_step**decay * (decay > -2))


def lattice_for(job, optimizer):
    if optimizer == "adamw":
        return Lattice(Cell("adamw", job.batch, job.rate, 0.1), 0.5, 5)
    if optimizer == "sgd":
        return Lattice(Cell("sgd", job.batch, 25 * job.rate, 5e-4), 1, 5)
    return Lattice(Cell("muon", 2 * job.batch, 0.002 if job.rate < 5e-4 else 0.08, 0.2), 0.5, 3)


def best_cell(job, optimizer):
    """Climb until each of the three has a worse value on both sides. Gives the cells' count too."""
    lattice, scores = lattice_for(job, optimizer), {}

    def score(place):
        if place not in scores and (cell := lattice.at(*place)):
            scores[place] = job.score(job.run(str(cell)), "val")
        return scores.get(place, -float("inf"))

    best, before = (0, 0, 0), None
    while best != before:
        before = best
        for axis in (1, 0, 2):
            line = [
                tuple(at + step * (axis == k) for k, at in enumerate(best)) for step in (0, -1, 1)
            ]
            best = max(line, key=score)
            if score(best) == -float("inf"):
                best = line[1]
    return lattice.at(*best), len(scores)
