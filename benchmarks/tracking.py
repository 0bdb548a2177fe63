"""How well each controller follows a known noise scale that drifts and jumps.

    python benchmarks/tracking.py

Micro-batch gradients are Gaussian, with variances that fall as 1/k over 50 directions, since a few
directions hold most of a network's noise. Error is the RMS of log2(batch / ideal batch). Jitter is
the RMS change of log2(batch) between steps, apart from the 50 after the start and after each jump,
where change is wanted.
"""

import math

import numpy as np

from noisebatch import control
from noisebatch.control.auto import best_batch
from noisebatch.noise.reading import Curvature, Reading

STEPS, MICRO_BATCH = 2000, 16
SPECTRUM = 1 / np.arange(1, 51) / sum(1 / np.arange(1, 51))
BOUNDS = {"batch_size": 64, "min_batch": 16, "max_batch": 4096}


def noise_scale_at(step):
    """It grows fourfold, jumps up four times at step 800, and down eight times at step 1,400."""
    return 64 * 4 ** (step / STEPS) * (4 if step >= 800 else 1) / (8 if step >= 1400 else 1)


def reading_of(generator, gradient, batch, halve=True):
    """The variance of one example's gradient is 1."""
    count = max(batch // MICRO_BATCH, 1 + halve)
    gradients = gradient + generator.normal(size=(count, 50)) * np.sqrt(SPECTRUM * count / batch)
    square, spread = gradients.mean(0) @ gradients.mean(0), gradients.var(0).sum()
    variance = batch * spread / (count - 1) if count > 1 else math.nan
    signal = square - variance / batch
    flat = Curvature(variance, signal, variance, signal)  # H = I
    return Reading(math.sqrt(square), spread, variance, signal, batch, count, curvature=flat)


def error_and_jitter(controller, ideal, seed):
    generator, decider, sizes = np.random.default_rng(seed), control.Decider(controller), []
    for step in range(STEPS):
        sizes.append(size := decider.batch_size)
        gradient = np.sqrt(SPECTRUM / noise_scale_at(step))
        reading = reading_of(generator, gradient, size, controller.halves_small_batches)
        decider.update(reading)
    ideals = [controller.clamp(ideal(noise_scale_at(step))) for step in range(STEPS)]
    errors, changes = np.log2(np.divide(sizes, ideals)), np.diff(np.log2(sizes))
    changes = np.delete(changes, [range(start, start + 50) for start in (0, 800, 1400)])
    return math.sqrt(np.mean(errors**2)), math.sqrt(np.mean(changes**2))


def figures(kind, C, seeds=range(10), **options):
    controller = kind(**BOUNDS | options | ({"C": C} if C else {}))

    def ideal(noise_scale):
        return C / MICRO_BATCH * noise_scale if C else best_batch(noise_scale, None)

    return np.mean([error_and_jitter(controller, ideal, seed) for seed in seeds], axis=0)


def main():
    print(
        "| Controller | C = 4: error | jitter | C = 16: error | jitter | C = 100: error | jitter |"
    )
    print("|---" * 7 + "|")
    kinds = (
        control.RawController,
        control.VarianceController,
        control.CurvatureController,
        control.PIDController,
        control.KalmanController,
    )
    for kind in kinds:
        cells = ["{:.2f} | {:.3f}".format(*figures(kind, C)) for C in (4, 16, 100)]
        print(f"| `{kind.__module__.rpartition('.')[2]}` | {' | '.join(cells)} |")
    print(
        "auto: error {:.2f}, jitter {:.3f}".format(
            *figures(control.AutoController, None, goal="steps", batch_size=16)
        )
    )


if __name__ == "__main__":
    main()
