"""Turn run folders into a table, figures and one HTML page."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from noisebatch.config.startup import preload
from noisebatch.errors import InputError
lazy from noisebatch.reporting import compact_table, write_report


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m noisebatch.report", description=__doc__)
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="DIR", help="a run, or a folder with runs in it"
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="where to write (default: DIR/report for one DIR, outputs/report for several)",
    )
    args = parser.parse_args(argv)
    out = args.out or (args.folders[0] if len(args.folders) == 1 else Path("outputs")) / "report"

    preload("noisebatch.reporting")

    try:
        report = write_report(args.folders, out)
    except (InputError, OSError) as error:
        print("error:", *str(error).split(), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    parts = (compact_table(report.table), report.critical_batch, f"Report: {report.page}")
    print(*filter(None, parts), sep="\n\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
