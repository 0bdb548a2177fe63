"""The benchmarks' command lines."""

import argparse


def options(documentation, names="names", **defaults):
    """`--device` and a flag for each default, followed by any number of `names`."""
    parser = argparse.ArgumentParser(
        description=documentation, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(names, nargs="*")
    for name, default in ({"device": "cpu"} | defaults).items():
        form = {"action": "store_true"} if default is False else {"type": type(default)}
        parser.add_argument(f"--{name.replace('_', '-')}", default=default, **form)
    return parser.parse_args()
