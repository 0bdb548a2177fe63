"""What someone's loader tells of its batches."""

from typing import Any

from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler


def batch_size_of(loader: Any) -> int | None:
    size = getattr(loader, "batch_size", None)
    return size or getattr(_batch_sampler(loader), "batch_size", None)


def drops_last(loader: Any) -> bool:
    return any(getattr(each, "drop_last", False) for each in (loader, _batch_sampler(loader)))


def population_of(loader: Any) -> int | None:
    """The data set's size, if the loader is known to draw from it without replacement."""
    sampler = getattr(_batch_sampler(loader), "sampler", None)
    if not isinstance(sampler, RandomSampler | SequentialSampler | DistributedSampler):
        return None
    return None if getattr(sampler, "replacement", False) else len(loader.dataset)


def _batch_sampler(loader: Any) -> Any:
    sampler = getattr(loader, "batch_sampler", None)
    return getattr(sampler, "batch_sampler", sampler)  # Accelerate shards it
