"""The entry points' slow imports."""

import atexit
import gc
import os
from functools import cache
from importlib import import_module


@cache  # a second freeze would keep the garbage of a sweep's earlier jobs
def preload(module: str) -> None:
    """Import a module whose objects the collector then leaves alone.

    It would otherwise sweep them again and again as they load, during the run, and on exit.
    """
    gc.disable()
    try:
        import_module(module)
        gc.freeze()
    finally:
        gc.enable()
    # Once Python has ended, Triton's bindings would list what was left alone as leaks.
    atexit.register(os.dup2, os.open(os.devnull, os.O_WRONLY), 2)
