"""Measure gradient noise and let it choose the batch size."""

# Importing torch takes seconds, so it waits for the first use of a name.
lazy import noisebatch.control
lazy import noisebatch.linear
lazy import noisebatch.optim  # noqa: F401
lazy from noisebatch.integrations.advice.advise import advise
lazy from noisebatch.integrations.advice.evidence import Advice
lazy from noisebatch.integrations.lightning.adaptive import AdaptiveBatch
lazy from noisebatch.integrations.lightning.monitor import NoiseMonitor
lazy from noisebatch.integrations.loop.adapt import adapt
lazy from noisebatch.integrations.loop.watch import watch
lazy from noisebatch.integrations.measure import measure_noise
lazy from noisebatch.noise.reading import Reading
lazy from noisebatch.noise.rules.custom import register_rule
lazy from noisebatch.prediction.model import load_model

__all__ = [
    "AdaptiveBatch",
    "Advice",
    "NoiseMonitor",
    "Reading",
    "adapt",
    "advise",
    "load_model",
    "measure_noise",
    "register_rule",
    "watch",
]
