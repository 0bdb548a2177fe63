"""What `advise` returns."""

import math
from dataclasses import dataclass
from os import PathLike

lazy from matplotlib.figure import Figure


@dataclass(frozen=True)
class Advice:
    """A batch and its peak rate, for a warm-up of 5% and then a linear decay to zero.

    Attributes:
        noise_scale: the one that the run is expected to have, from the best pilot.
        step_cost: a step's fixed time, over the time for one example.
        pilots: each one's held-out loss by its rate, at `pilot_batch`. Infinite if it blew up.
        seconds: what the advice took.
        cost: that over the seconds which the run is expected to take.
    """

    batch: int
    lr: float
    noise_scale: float
    step_cost: float
    pilot_batch: int
    pilots: dict[float, float]
    seconds: float
    cost: float

    def __str__(self) -> str:
        return (
            f"batch {self.batch} with lr {self.lr:g}, from {len(self.pilots)} pilots that took "
            f"{self.seconds:.1f} s ({self.cost:.0%} of the run)"
        )

    def plot(self, path: str | PathLike[str] | None = None) -> Figure:
        """The evidence for the rate and for the batch. It is saved to `path`, if one is given."""
        figure = Figure(figsize=(8, 3.2), layout="constrained")
        rates, batches = figure.subplots(1, 2)
        finished = {rate: loss for rate, loss in self.pilots.items() if math.isfinite(loss)}
        rates.plot(list(finished), list(finished.values()), "o-", label="pilots")
        if blown := [rate for rate in self.pilots if rate not in finished]:
            rates.plot(blown, [max(finished.values())] * len(blown), "x", c="C3", label="blew up")
        rates.axvline(self.lr, c="C1", label=f"advised for the whole run: {self.lr:g}")
        rates.set(xscale="log", xlabel="Learning rate (log scale)", ylabel="Held-out loss")
        rates.set_title(f"Pilots at batch {self.pilot_batch}")

        sizes = [self.batch * 2 ** (k / 4) for k in range(-16, 17)]
        times = [(1 + self.noise_scale / size) * (self.step_cost + size) for size in sizes]
        batches.plot(sizes, [each / min(times) for each in times], label="predicted")
        batches.axvline(self.batch, c="C1", label=f"advised: {self.batch}")
        batches.set(xscale="log", xlabel="Batch (log scale)", ylabel="Time, over the shortest")
        batches.set_title(f"Expected noise scale {self.noise_scale:,.0f}")
        for axes in (rates, batches):
            axes.legend(loc="upper center", framealpha=1)
            axes.grid(alpha=0.25)
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure
