"""Runs a Hydra entry point so that what goes wrong comes out as one line."""

import os
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from noisebatch.config.arguments import given_values, is_sweep, quote, quoted_where_needed
from noisebatch.config.check import unknown_key
from noisebatch.config.inheritance import inherit_settings
from noisebatch.config.store import TakesArguments
from noisebatch.errors import (
    InputError,
    NoisebatchError,
    Stopped,
    naming_memory_errors,
    showing_warnings,
)
from noisebatch.runs.folder import RunFolder

_EXPECTED = (NoisebatchError, HydraException, OmegaConfBaseException, OSError)


def run_command(main: Callable[[], object]) -> None:
    """Exit with 2 for bad input, 1 for a failed run, and 128 + the signal for a stopped one."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra pass errors on instead of printing them
    before = signal.signal(signal.SIGTERM, _stop)
    try:
        with _arguments_prepared():
            main()
    except Stopped as stop:
        _exit(stop.message, 128 + stop.signal)
    except KeyboardInterrupt:
        _exit("interrupted", 130)
    except _EXPECTED as error:
        fail(error)
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def _arguments_prepared() -> Iterator[None]:
    typed, arguments = sys.argv[1:], quoted_where_needed(sys.argv[1:])
    added, given = inherit_settings(arguments), given_values(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        resumes = given.get("resume", "null") != "null"
        if resumes and "hydra.run.dir" not in given and not is_sweep(arguments):
            # Hydra makes a folder that a resume does not use, and this one may be read-only.
            added.append(f"hydra.run.dir={quote(str(Path(scratch, 'run')))}")
        # Hydra takes overrides only in one unbroken row.
        first = next((at for at, each in enumerate(arguments) if given_values([each])), 0)
        sys.argv[1:] = [*arguments[:first], *added, *arguments[first:]]
        try:
            yield
        finally:
            sys.argv[1:] = typed


def _stop(number: int, _: object) -> None:
    """Raise, so that a launcher ends its jobs, which a plain death would leave running."""
    raise Stopped("stopped by SIGTERM", number)


@contextmanager
def hydra_job() -> Iterator[tuple[RunFolder, list[str]]]:
    """Gives the job's folder and overrides.

    An error ends a single run with one line. In a sweep, it is named, and the other jobs still run.
    """
    job = HydraConfig.get()
    folder = RunFolder(Path(job.runtime.output_dir))
    try:
        # The change of folder undoes `hydra.job.chdir`.
        with naming_memory_errors(), showing_warnings(), chdir(job.runtime.cwd):
            yield folder, list(job.overrides.task)
    except Stopped as stop:
        if job.runtime.choices["hydra/launcher"] == "basic":
            raise
        # In a process of its own, an exit would leave the launcher without a result.
        raise NoisebatchError(stop.message) from None
    except _EXPECTED as error:
        if job.mode != RunMode.MULTIRUN:
            fail(error)
        _print_line(f"job {job.job.num} failed: {_describe(error)}")
        raise
    finally:
        with suppress(OSError):  # Hydra makes the folder first; leave no empty one behind
            folder.path.rmdir()


def fail(error: Exception) -> None:
    """Exit with one line."""
    if os.environ.get("NOISEBATCH_TRACEBACK"):
        raise error
    bad_input = isinstance(error, InputError | HydraException | OmegaConfBaseException)
    _exit(f"error: {_describe(error)}", 2 if bad_input else 1)


def _print_line(message: str) -> None:
    print(re.sub(r"\s*\n\s*", " ", message.strip()), file=sys.stderr)


def _exit(message: str, status: int) -> None:
    _print_line(message)
    raise SystemExit(status)


def _describe(error: BaseException) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={name} does not exist; there are {', '.join(error.options)}"
    cause = error.__cause__ if isinstance(error, HydraException) else error
    if isinstance(cause, ConfigAttributeError | ConfigKeyError) and cause.parent_node is not None:
        key = str(cause.full_key)
        prefix = key.removesuffix(str(cause.key))
        if isinstance(cause.object_type, type) and issubclass(cause.object_type, TakesArguments):
            return f"{key} is not a setting; write +{key}=... to pass it to {prefix}_target_"
        return unknown_key(prefix, cause.key, cause.parent_node, cause.parent_node.get("name"))
    if isinstance(cause, OmegaConfBaseException):
        return f"{cause.full_key}: {str(cause).splitlines()[0]}"
    if taken := re.search(r"already at '(data|model|loss|metric)\.(\w+)'", str(error)):
        group, key = taken.groups()
        return (
            f"{group}.{key} is set already: drop the + to change it, or write "
            f"+{group}.kwargs.{key}=... to pass your own {key} to {group}._target_"
        )
    if override := getattr(error, "override", None):
        return f"cannot parse {override}; quote a value with special characters: \"key='value'\""
    return str(error)
