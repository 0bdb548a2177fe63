"""How loader workers start."""

import sys


def start_method(workers: int) -> str | None:
    """Linux forks: its default would import torch again, and refuse a Dataset that has a lambda."""
    if not workers:
        return None
    return "fork" if sys.platform == "linux" else "spawn"
