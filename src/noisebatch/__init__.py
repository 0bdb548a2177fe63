"""Measure gradient noise and let it choose the batch size."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from noisebatch.integrations.lightning.adaptive import AdaptiveBatch as AdaptiveBatch
    from noisebatch.integrations.lightning.monitor import NoiseMonitor as NoiseMonitor
    from noisebatch.integrations.measure import measure_noise as measure_noise
    from noisebatch.noise.reading import Reading as Reading
    from noisebatch.noise.rules.custom import register_rule as register_rule
    from noisebatch.prediction.model import load_model as load_model

# Importing torch takes seconds, so each name is imported when it is first used.
_HOMES = {
    "AdaptiveBatch": "integrations.lightning.adaptive",
    "NoiseMonitor": "integrations.lightning.monitor",
    "Reading": "noise.reading",
    "measure_noise": "integrations.measure",
    "register_rule": "noise.rules.custom",
    "load_model": "prediction.model",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("control", "linear", "optim"):
        return import_module(f"noisebatch.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'noisebatch' has no attribute {name!r}")
    return getattr(import_module(f"noisebatch.{_HOMES[name]}"), name)
