"""Predict with a finished run's model, and write the result as CSV."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

from noisebatch.config.startup import preload
from noisebatch.errors import InputError, NoisebatchError, naming_memory_errors, showing_warnings
from noisebatch.formats.files import atomic_write
lazy from noisebatch.prediction.files import read_inputs
lazy from noisebatch.prediction.model import load_model
lazy from noisebatch.prediction.output import write_predictions

_OUR_HEADER = re.compile(rb'|file,(.*,)?prediction(_0,.*|,"?p\(.*)?\r?\n?')
_TRUTH = {"true": True, "false": False}.__getitem__
# How each setting's value is read. A wrong one raises KeyError.
READING: dict[str, Callable[[str], object]] = {
    "data.encoding": str,
    "data.decimal": {"point": "point", "comma": "comma"}.__getitem__,
    "data.missing": lambda words: [word.strip(" '\"") for word in words.strip("[]").split(",")],
    "data.day_first": _TRUTH,
    "data.header": _TRUTH,
    "data.check_indices": _TRUTH,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m noisebatch.predict",
        description=__doc__,
        epilog=f"Files are read as the run's were. Among the inputs, one of {', '.join(READING)}, "
        "followed by =VALUE, changes that.",
    )
    add = parser.add_argument
    add("run", type=Path, metavar="RUN_DIR", help="the folder of a finished run")
    add(
        "inputs", nargs="+", metavar="INPUT", help="images, folders, tables, svmlight or text files"
    )
    add("--out", type=Path, metavar="FILE", help="where to write (default: standard output)")
    add("--weights", choices=["best", "last"], help="default: those of the run's final figures")
    return parser


def _reading_settings(words: Sequence[str]) -> dict[str, object]:
    settings: dict[str, object] = {}
    for key, _, value in (word.partition("=") for word in words):
        try:
            settings[key.removeprefix("data.")] = READING[key](value)
        except KeyError:
            raise InputError(f"{key}={value} is not a setting of predict; see --help") from None
    return settings


def _may_replace(out: Path, inputs: Sequence[Path]) -> bool:
    """Whether it is empty, or holds predictions that are not an input."""
    if not out.is_file() or any(path.exists() and out.samefile(path) for path in inputs):
        return False
    with out.open("rb") as earlier:
        return bool(_OUR_HEADER.fullmatch(earlier.readline()))


def _predict(args: argparse.Namespace) -> None:
    words = [word for word in args.inputs if word.startswith("data.") and "=" in word]
    paths, changes = [Path(w) for w in args.inputs if w not in words], _reading_settings(words)
    if not paths:
        raise InputError("name a file or a folder to predict")
    if args.out and args.out.exists() and not _may_replace(args.out, paths):
        raise InputError(f"--out: {args.out} holds something other than predictions")
    preload("noisebatch.prediction.output")

    model = load_model(args.run, args.weights)
    inputs = read_inputs(paths, model.spec, model.settings["data"] | changes)
    with atomic_write(args.out) if args.out else nullcontext(sys.stdout.buffer) as file:
        count = write_predictions(model, inputs, file)
        file.flush()
    if args.out:
        print(f"Wrote {count:,} predictions to {args.out}")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with naming_memory_errors(), showing_warnings():
            _predict(_parser().parse_intermixed_args(argv))
    except BrokenPipeError:  # as after `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (NoisebatchError, OSError) as error:
        print("error:", *str(error).split(), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
