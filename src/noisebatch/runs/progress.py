"""The progress bar of a run."""

import sys
import threading
from typing import Any

from tqdm import tqdm

LOG_FILE_INTERVAL = 10  # seconds between updates when the output is not a terminal
# Its own lock would start a process, which complains of a leak when a run is killed.
tqdm.set_lock(threading.RLock())


def progress_bar(text: str, **options: Any) -> tqdm[Any]:
    """A bar from 0 to 1, followed by `text` in tqdm's format."""
    interval = 0.1 if sys.stderr.isatty() else LOG_FILE_INTERVAL
    form = "{percentage:3.0f}% |{bar}| " + text
    return tqdm(total=1.0, bar_format=form, mininterval=interval, miniters=0, **options)
