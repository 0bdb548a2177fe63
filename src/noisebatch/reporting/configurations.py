"""Gather the runs that repeat one experiment."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from noisebatch.reporting.names import name_all
from noisebatch.reporting.runs import Run, find_runs, read_run
from noisebatch.reporting.settings import Settings, settings_of


@dataclass(frozen=True)
class Configuration:
    name: str
    settings: Settings
    runs: list[Run]

    @property
    def pools(self) -> list[list[Run]]:
        """The runs to average: the finished ones together, and each unfinished one alone."""
        finished = [run for run in self.runs if run.finished]
        unfinished = [[run] for run in self.runs if not run.finished]
        return [finished, *unfinished] if finished else unfinished


def load_configurations(folders: Iterable[str | Path]) -> list[Configuration]:
    """Read the runs under the folders, and return their configurations in order of name."""
    runs = [read_run(path) for path in find_runs(map(Path, folders))]
    # Only where the data's own settings are alike does its content need a name.
    sources = [repr(settings_of({"data": run.config.get("data")})) for run in runs]
    contents = Counter(
        source for source, _ in set(zip(sources, (r.data for r in runs), strict=True))
    )
    repeats = defaultdict(list)
    for run, source in zip(runs, sources, strict=True):
        own = settings_of(run.config)
        own |= {"data.checksum": run.data} if contents[source] > 1 else {}
        repeats[frozenset(own.items())].append((own, run))
    settings = [members[0][0] for members in repeats.values()]
    pools = ([run for _, run in members] for members in repeats.values())
    configurations = map(Configuration, name_all(settings), settings, pools, strict=True)
    return sorted(configurations, key=_numbers_by_value)


def metrics_of(configurations: Iterable[Configuration]) -> list[str]:
    return sorted({run.metric for each in configurations for run in each.runs if run.metric})


def _numbers_by_value(configuration: Configuration) -> list[str | float]:
    """A sort key that puts C=50 before C=100."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)", configuration.name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]
