"""Time the whole `fit` of each solver for linear models, to within 1e-8 of the minimum.

    python benchmarks/linear_models/speed.py LIBSVM_FOLDER --cifar10 IMAGE_FOLDER

Every solver is timed at the loosest tolerance that turns out to be enough, and the search for that
is not counted. Ours must also prove the gap, in `dual_gap_`; a peer is spared the proof.

What is found is kept in a file, so a run that is stopped goes on where it was.
"""

import argparse
import json
import logging
import math
import multiprocessing
import signal
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from contestants import ours, peers, weights_of
from data_sets import Files
from problems import HALVES
from threadpoolctl import threadpool_limits

GAP = 1e-8
TOLERANCES = [10 ** (-half / 2) for half in range(-2, 29)]
FIRST_CAP, QUICK = 0.1, 0.03  # seconds
FINAL = 2.5  # a peer that is this many times slower than another on one thread is not timed
ROUNDS, REPEATS, ROUND_SECONDS = 2, 100, 0.25
# A forked child shares the data and the compiled code, and its alarm can end a fit inside C.
FORK = multiprocessing.get_context("fork")


def in_child(work):
    """What `work` returns, or None if its alarm rang or it failed."""
    receiver, sender = FORK.Pipe(duplex=False)
    process = FORK.Process(target=lambda: sender.send(work()))
    process.start()
    process.join()
    return None if process.exitcode else receiver.recv()


def best_time(fit, seconds, clock=time.perf_counter):
    times = []
    while len(times) < REPEATS and sum(times) < seconds:
        began = clock()
        fit()
        times.append(clock() - began)
    return min(times)


def attempt(fit, excess_of, cap):
    """The processor time on one thread and the excess, or None if the fit passes the cap."""

    def work():
        signal.setitimer(signal.ITIMER_PROF, cap)
        began = time.thread_time()
        model = fit()
        seconds = time.thread_time() - began
        signal.setitimer(signal.ITIMER_PROF, 0)
        if (excess := excess_of(model)) <= GAP and seconds < 10 * QUICK:
            seconds = best_time(fit, QUICK, time.thread_time)
        return seconds, excess

    return in_child(work)


def search(contestant, excess_of, cap, tolerance=TOLERANCES[0]):
    """Tighten the tolerance until the gap is reached, and give it with the time.

    The time is None at the cap, and infinite for a solver that stops short at any tolerance.
    """
    while (result := attempt(contestant(tolerance), excess_of, cap)) is not None:
        seconds, excess = result
        if excess < -GAP / 10:
            raise SystemExit(f"a solver went {-excess} below the proven minimum")
        if excess <= GAP or tolerance == TOLERANCES[-1]:
            return tolerance, seconds if excess <= GAP else math.inf
        # The excess falls with the tolerance's square at best, so a cube root skips too little.
        promising = tolerance * min(0.9, (GAP / excess) ** (1 / 3) if seconds > QUICK else 1)
        tolerance = next((each for each in TOLERANCES if each <= promising), TOLERANCES[-1])
    return tolerance, None


@threadpool_limits.wrap(1)
def finalists(problem, last_cap):
    """The tolerances of the peers that could be the fastest. The cap rises until they show."""
    best = ours(problem, "newton")(GAP / 1000)()
    assert best.dual_gap_ <= GAP / 100 * problem.unit
    minimum, contestants = problem.objective(*weights_of(best)), peers(problem)
    compile_skglm(problem, contestants)

    def excess_of(model):
        return (problem.objective(*weights_of(model)) - minimum) / problem.unit

    found, cap = dict.fromkeys(contestants, (TOLERANCES[0], None)), FIRST_CAP
    while True:
        for name, (tolerance, seconds) in found.items():
            if seconds is None:
                enough = FINAL * min(each or math.inf for _, each in found.values())
                found[name] = search(
                    contestants[name], excess_of, min(cap, enough + FIRST_CAP), tolerance
                )
        enough = min(FINAL * min(each or math.inf for _, each in found.values()), last_cap)
        if cap >= enough:
            return {name: each for name, each in found.items() if (each[1] or math.inf) <= enough}
        cap = min(4 * cap, enough)


def compile_skglm(problem, names):
    if "skglm" in names:
        chosen = np.random.default_rng(0).permutation(len(problem.y))[:500]
        few = replace(problem, rows=problem.rows[chosen][:, :200], y=problem.y[chosen], l1=1e-9)
        peers(few)["skglm"](1e-3)()


def own_tolerance(problem):
    """The loosest at which our fit proves the gap. The search also compiles our kernels."""
    return next(
        tolerance
        for tolerance in TOLERANCES
        if ours(problem)(tolerance)().dual_gap_ <= GAP * problem.unit
    )


def race(problem, known):
    """Each contestant's best time. A peer may use one thread or all, and ours runs as it comes."""
    compile_skglm(problem, known["finalists"])
    entries = [("auto", ours(problem), own_tolerance(problem), None)]
    for name, (tolerance, _) in known["finalists"].items():
        entries += [(name, peers(problem)[name], tolerance, threads) for threads in (None, 1)]

    def timed(contestant, tolerance, threads):
        threadpool_limits(threads)
        return best_time(contestant(tolerance), ROUND_SECONDS)

    times = {}
    for name, *entry in entries * ROUNDS:
        seconds = in_child(partial(timed, *entry))
        times[name] = min(seconds, times.get(name, math.inf))
    return times


def described(problem):
    rows, kind = problem.rows, f"{problem.classes} classes" if problem.classes else "squares"
    density = "dense" if isinstance(rows, np.ndarray) else f"{rows.nnz / len(problem.y):.0f} a row"
    penalty = " + ".join(["L1"] * bool(problem.l1) + ["L2"] * bool(problem.l2))
    model = f"{kind}, {penalty}" + ", no intercept" * (not problem.intercept)
    return f"{rows.shape[0]:,} × {rows.shape[1]:,}, {density} | {model}"


def milliseconds(seconds):
    return np.format_float_positional(seconds * 1e3, 3, fractional=False, trim="-")


def report(results, cap):
    print("| Problem | Rows | Model | auto, ms | Fastest peer | ms | Ratio |")
    print("|---|---|---|--:|---|--:|--:|")
    ratios, capped = [], []
    for name, known in results.items():
        times = dict(known["times"])
        own = times.pop("auto")
        if not times:
            capped.append(f"{name} (auto: {milliseconds(own)} ms)")
            continue
        peer = min(times, key=times.get)
        ratios.append(times[peer] / own)
        cells = [milliseconds(own), peer, milliseconds(times[peer]), f"{ratios[-1]:.2f}"]
        print("| " + " | ".join([name, known["shape"], *cells]) + " |")
    if ratios:
        mean, least = geometric_mean(ratios), min(ratios)
        print(f"\nGeometric mean {mean:.2f} and least {least:.2f}, on {len(ratios)} problems.")
    print(f"Left out, as no peer reached the gap in {cap:g} s: {', '.join(capped) or 'none'}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("libsvm", type=Path, help="a folder of the LIBSVM data sets")
    parser.add_argument("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--cifar10", type=Path, help="holds test/CLASS/IMAGE")
    parser.add_argument("--half", choices=HALVES, default="set_aside")
    parser.add_argument("--only", nargs="+", help="names of problems")
    parser.add_argument("--cap", type=float, default=20, help="seconds allowed for one fit")
    parser.add_argument("--results", type=Path, default="outputs/linear_speed.json")
    parser.add_argument("--search-only", action="store_true", help="find tolerances, time nothing")
    parser.add_argument("--again", action="store_true", help="time what has been timed before")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)  # Cyanure logs every fit
    problems = HALVES[options.half](Files(options.libsvm, options.fashion, options.cifar10))
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    if options.cifar10 is None and problems.pop("CIFAR-10", None):
        print("CIFAR-10 is left out: --cifar10 names its folder.\n")
    for name in options.only or problems:
        known = results.setdefault(name, {})
        search_due = "finalists" not in known
        race_due = not options.search_only and (options.again or "times" not in known)
        if search_due or race_due:
            problem = problems[name]()
            if search_due:
                known |= {"shape": described(problem), "finalists": finalists(problem, options.cap)}
            if race_due:
                known["times"] = race(problem, known)
            options.results.write_text(json.dumps(results, indent=1))
    timed = [name for name in problems if "times" in results.get(name, ())]
    report({name: results[name] for name in timed}, options.cap)


if __name__ == "__main__":
    main()
