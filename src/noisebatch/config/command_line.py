"""Runs a Hydra entry point so that what goes wrong comes out as one line."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from noisebatch.config import schema
from noisebatch.config.check import unknown_key
from noisebatch.errors import InputError, NoisebatchError, Stopped

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the folder inside the package; a checkout has it at the top.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def run_command(main: Callable[[], object]) -> None:
    """Exit with 2 for bad input, 1 for a failed run, and 128 + the signal for a stopped one."""
    full_errors = "HYDRA_FULL_ERROR" in os.environ
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra pass errors on instead of printing them
    try:
        main()
    except Stopped as stop:
        _exit(stop.message, 128 + stop.signal)
    except KeyboardInterrupt:
        _exit("interrupted", 130)
    except (NoisebatchError, HydraException, OmegaConfBaseException, OSError) as error:
        if full_errors:
            raise
        failed_run = isinstance(error, NoisebatchError | OSError) and not isinstance(
            error, InputError | HydraException
        )
        _exit(f"error: {_describe(error)}", 1 if failed_run else 2)


def _exit(message: str, status: int) -> None:
    print(re.sub(r"\s*\n\s*", " ", message.strip()), file=sys.stderr)
    raise SystemExit(status)


def _describe(error: BaseException) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={name} does not exist; there are {', '.join(error.options)}"
    cause = error.__cause__ if isinstance(error, HydraException) else error
    if isinstance(cause, ConfigAttributeError | ConfigKeyError) and cause.parent_node is not None:
        key = str(cause.full_key)
        prefix = key.removesuffix(str(cause.key))
        if isinstance(cause.object_type, type) and issubclass(cause.object_type, schema.Own):
            return f"{key} is not a setting; write +{key}=... to pass it to {prefix}_target_"
        return unknown_key(key, [f"{prefix}{name}" for name in cause.parent_node])
    if isinstance(cause, OmegaConfBaseException):
        return f"{cause.full_key}: {str(cause).splitlines()[0]}"
    if override := getattr(error, "override", None):
        return f"cannot parse {override}; quote a value with special characters: \"key='value'\""
    return str(error)
