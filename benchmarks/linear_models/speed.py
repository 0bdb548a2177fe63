"""Time each solver for linear models until its objective is within 1e-8 of the minimum.

    python benchmarks/linear_models/speed.py FOLDER_OF_SVMLIGHT_FILES

Ours must also prove the gap, since `tol` asks for that. A peer is spared the proof: it is timed at
the loosest tolerance that turns out to be enough, and the search for that is not counted.
"""

import argparse
import json
import logging
import math
import multiprocessing
import signal
import time
import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from problems import DATA_SETS, load, ours, peers, problems

GAP = 1e-8
TOLERANCES = [10 ** (-half / 2) for half in range(1, 29)]
REPEATS, REPEAT_SECONDS = 20, 0.5
OURS = ("auto", "saga")
PEERS = ("sklearn saga", "lbfgs", "liblinear", "Cholesky", "coordinate descent", "Cyanure", "skglm")
# A forked child shares the data and the compiled code, and its alarm can end a fit inside C.
FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Timing:
    """If the gap was not `reached`, `seconds` is a lower bound: the cap, or infinite for a solver
    that stops short at any tolerance."""

    seconds: float
    reached: bool

    def __str__(self):
        if self.seconds == math.inf:
            return "stops short"
        digits = np.format_float_positional(self.seconds * 1e3, 3, fractional=False, trim="-")
        return digits if self.reached else f"> {digits}"


def time_fit(fit, problem, minimum, cap):
    """The fit's best time and its distance from the minimum, or None if it passed the cap."""

    def child(pipe):
        times = []
        while len(times) < REPEATS and sum(times) < REPEAT_SECONDS:
            signal.setitimer(signal.ITIMER_REAL, cap)
            began = time.perf_counter()
            coefficients = fit()
            times.append(time.perf_counter() - began)
            signal.setitimer(signal.ITIMER_REAL, 0)
            if len(times) == 1 and not (excess := problem.objective(coefficients) - minimum) <= GAP:
                break
        pipe.send((min(times), excess))

    receiver, sender = FORK.Pipe(duplex=False)
    process = FORK.Process(target=child, args=(sender,))
    process.start()
    process.join()
    if process.exitcode not in (0, -signal.SIGALRM):
        raise SystemExit(f"a fit of {problem.name} failed")
    return None if process.exitcode else receiver.recv()


def time_solver(prepare, tolerances, problem, minimum, cap):
    """Tighten the tolerance until the gap is reached. Gives the timing and the last tolerance."""
    promising = math.inf
    for tolerance in tolerances:
        if tolerance > max(promising, tolerances[-1]):
            continue
        result = time_fit(prepare(problem, tolerance), problem, minimum, cap)
        if result is None:
            return Timing(cap, False), tolerance
        seconds, excess = result
        if excess < -GAP / 10:
            raise SystemExit(f"{problem.name}: a solver went {-excess} below the proven minimum")
        if excess <= GAP:
            return Timing(seconds, True), tolerance
        if seconds > REPEAT_SECONDS:
            # The excess falls with the tolerance's square at best, so a cube root skips too little.
            promising = tolerance * (GAP / excess) ** (1 / 3)
    return Timing(math.inf, False), tolerance


def compile_for(problem):
    """Numba's compiling is left out of every timing, ours and skglm's."""
    chosen = np.random.default_rng(0).permutation(len(problem.y))[:500]
    few = replace(problem, rows=problem.rows[chosen][:, :200], y=problem.y[chosen])
    for solver in OURS:
        ours(solver, few, 1e-3)()
    if "skglm" in peers(few):
        peers(few)["skglm"](few, 1e-3)()
    _ = problem.by_column


def time_problem(problem, cap, known):
    """`known` holds the minimum and the tolerances that earlier runs found, and gains the rest."""
    compile_for(problem)
    if "minimum" not in known:
        known["minimum"] = problem.objective(ours("newton", problem, GAP / 100)())
    shared = (problem, known["minimum"], cap)
    timings = {name: time_solver(partial(ours, name), [GAP], *shared)[0] for name in OURS}
    for name, prepare in peers(problem).items():
        remaining = [tolerance for tolerance in TOLERANCES if tolerance <= known.get(name, 1)]
        timings[name], known[name] = time_solver(prepare, remaining, *shared)
    return timings


def speed_ups(timings):
    """Of auto over the fastest peer, and of our SAGA over scikit-learn's. None if not known."""

    def ratio(peer, own):
        return peer.seconds / own.seconds if own.reached and peer.seconds < math.inf else None

    fastest = min((timings[name] for name in PEERS if name in timings), key=lambda t: t.seconds)
    saga = timings.get("sklearn saga", Timing(math.inf, False))
    return [
        (ratio(peer, timings[own]), peer.reached)
        for peer, own in zip((fastest, saga), OURS, strict=True)
    ]


def row(name, timings):
    ratios = [
        "" if value is None else f"{'' if exact else '> '}{value:.1f}"
        for value, exact in speed_ups(timings)
    ]
    return (
        "| "
        + " | ".join([name, *(str(timings.get(s, "")) for s in (*OURS, *PEERS)), *ratios])
        + " |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", help="holds a9a.bz2, w8a.bz2, news20.bz2 and abalone_scale.bz2")
    parser.add_argument("--fashion", default="/usr/share/datasets/fashion-mnist", help="IDX files")
    parser.add_argument("--sets", nargs="+", choices=DATA_SETS, default=DATA_SETS)
    parser.add_argument("--cap", type=float, default=20, help="seconds allowed for one fit")
    parser.add_argument(
        "--tolerances",
        type=Path,
        default="outputs/linear_tolerances.json",
        help="where the peers' tolerances are remembered, so that a later run need not search",
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)  # Cyanure logs every fit
    known = json.loads(options.tolerances.read_text()) if options.tolerances.exists() else {}
    columns = ["Milliseconds", *OURS, *PEERS, "Fastest peer / auto", "sklearn saga / saga"]
    print("| " + " | ".join(columns) + " |\n|---|" + "--:|" * (len(columns) - 1))
    ratios = []
    for name in options.sets:
        for problem in problems(name, *load(name, options.folder, options.fashion)):
            timings = time_problem(problem, options.cap, known.setdefault(problem.name, {}))
            options.tolerances.parent.mkdir(parents=True, exist_ok=True)
            options.tolerances.write_text(json.dumps(known, indent=1))
            print(row(problem.name, timings), flush=True)
            ratios.append([value for value, _ in speed_ups(timings)])
    for title, values in zip(columns[-2:], zip(*ratios, strict=True), strict=True):
        if found := [value for value in values if value is not None]:
            print(
                f"\n{title}: geometric mean {geometric_mean(found):.2f} and least {min(found):.2f},"
                f" on {len(found)} of {len(values)} problems. A capped peer counts as the cap."
            )


if __name__ == "__main__":
    main()
