"""What to do when a pass runs out of memory."""

import logging

from noisebatch.errors import OutOfMemory

log = logging.getLogger("noisebatch")


def smaller_chunk(failed: int, micro_batch: int, allowed: bool) -> int:
    """About half the size that failed, in whole micro-batches while that is possible."""
    half = failed // 2
    if not half:
        raise OutOfMemory("out of memory on a single example")
    size = half // micro_batch * micro_batch or half
    if not allowed:
        raise OutOfMemory(
            f"out of memory on {failed} examples at once. Chunks would change this model or its "
            f"loss, so they must be asked for: resume with device.chunk_size={size}"
        )
    log.warning("out of memory on %d examples at once; going on in chunks of %d", failed, size)
    return size
