"""The folder that a run was started in, which its relative paths and own modules refer to."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

log = logging.getLogger("noisebatch")


@contextmanager
def working_in(folder: str | None) -> Iterator[None]:
    """Look for files and modules there first. If it is unknown or gone, the current one serves."""
    with ExitStack() as undo:
        if folder is not None and Path(folder).is_dir():
            undo.enter_context(chdir(folder))
            sys.path.insert(0, folder)
            undo.callback(sys.path.remove, folder)
        elif folder is not None:
            log.warning("the run was started in %s, which is gone; using %s", folder, Path.cwd())
        yield
