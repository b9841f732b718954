"""Each main call, dense and low rank, against the quickest short version in plain JAX
or NumPyro. A cell is one call, one way of running it, float32 or float64, and a size
drawn log-uniformly: 2 to 3000 variables eagerly and under `jit` and `grad`, 2 to 64
under `vmap`, and 2 to 40 under `scan`. `grad` is in every array. A batch holds about a
million matrix entries, and a `scan` takes 1000 steps. The filter is a `scan` of 1000
steps, under `jit` and `grad`. Only schurx checks its input, and only its programs hold
a more careful second attempt.

`make bench SUITES="everyday --seed 7"` draws other sizes.
"""

import functools
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

import schurx as sx

from . import workloads
from .harness import Row, assert_same, isolated, timed

LARGEST = {"eager": 3000, "jit": 3000, "grad": 3000, "vmap": 64, "scan": 40}
STEPS = 1000
# The time of launching a program, which the worst cell is allowed on top.
ALLOWANCE = 20e-6


def _run_as(way, function, arity):
    def total(*arrays):
        return sum(map(jnp.sum, jax.tree.leaves(function(*arrays))))

    ways = {
        "jit": function,
        "grad": jax.value_and_grad(total, tuple(range(arity))),
        "vmap": jax.vmap(function),
        "scan": lambda *arrays: jax.lax.map(lambda each: function(*each), arrays),
    }
    return function if way == "eager" else jax.jit(ways[way])


def _race(calls, seconds=0.1, rounds=3):
    """The median of each call, over rounds in which they take turns."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            end = time.perf_counter() + seconds
            while time.perf_counter() < end:
                times[name].append(timed(call)[1])
    return {name: statistics.median(each) for name, each in times.items()}


def _comparable(results, way, workload):
    """A symmetric matrix has many gradients, which share their symmetric part."""
    if way != "grad":
        return workload.check(results) if workload.check else results
    kinds = [kind for kind, *_ in workload.arrays.values()]
    slopes = zip(kinds, results[1], strict=True)
    parts = [results[0], *(g + g.T if kind == "cov" else g for kind, g in slopes)]
    return 1 + np.abs(np.concatenate([np.ravel(part) for part in parts]))


def cell(name, workload, way, n, bits, rng):
    batch = {"vmap": (10**6 // n**2,), "scan": (STEPS,)}.get(way, ())
    jax.clear_caches()
    with jax.enable_x64(bits == 64):
        arrays = [jnp.asarray(x) for x in workloads.draw(workload, rng, batch)]
        calls = {
            rival: functools.partial(_run_as(way, function, len(arrays)), *arrays)
            for rival, function in workload.programs.items()
        }
        first = {rival: timed(call) for rival, call in calls.items()}
        ours, *others = (_comparable(x, way, workload) for x, _ in first.values())
        for other in others:
            assert_same(ours, other, 1e-8 if bits == 64 else 1e-3)
        times = _race(calls)
    mine = times.pop("schurx")
    peer = min(times, key=times.get)
    return Row(
        f"{name}, float{bits}",
        mine,
        peer,
        times[peer],
        compile_seconds=first["schurx"][1],
        cell={"way": way, "size": n, "peer's first call": first[peer][1]},
    )


def _cells(rng):
    def size(largest, least=2):
        return round(np.exp(rng.uniform(np.log(least), np.log(largest))))

    for bits in (64, 32):
        for name, make in workloads.WORKLOADS.items():
            for way, largest in LARGEST.items():
                yield name, make, way, size(largest), bits
        for way in ("jit", "grad"):
            make = functools.partial(workloads.kalman_filter, steps=STEPS)
            for n in (size(6), size(16, 7), size(LARGEST["scan"], 17)):
                yield "filter", make, way, n, bits
        for n in (6, size(16, 9), size(32, 17), size(64, 33)):
            yield "conditional", workloads.conditional, "vmap", n, bits


def _mean(work, rows, kind, target, times=lambda row: (row.ours, row.theirs)):
    ours, theirs = map(statistics.geometric_mean, zip(*map(times, rows), strict=True))
    return Row(f"{work} (cells: {len(rows)})", ours, "best peer", theirs, kind, target)


def summary(rows):
    def those(name="", ways=("jit", "grad", "vmap", "scan"), low=2, high=3000):
        return [
            row
            for row in rows
            if name in ("", row.work.partition(",")[0])
            and row.cell["way"] in ways
            and low <= row.cell["size"] <= high
        ]

    def first_calls(row):
        return row.compile_seconds, row.cell["peer's first call"]

    yield _mean("Compiled, geometric mean", those(), "faster", 1.5)
    worst = min(those(), key=lambda row: row.theirs / max(row.ours - ALLOWANCE, 1e-9))
    place = f"{worst.work}, `{worst.cell['way']}`, n = {worst.cell['size']}"
    work = f"The worst compiled cell, less 20 µs: {place}"
    yield Row(work, worst.ours - ALLOWANCE, worst.peer, worst.theirs, target=0.8)
    for way in ("jit", "grad", "vmap", "scan"):
        yield _mean(f"`{way}` alone", those(ways=[way]), "faster", None)
    for low, high, target in ((6, 6, 5), (9, 64, 2)):
        sizes = f"{low} to {high}" if low < high else low
        batches = those("conditional", ["vmap"], low, high)
        yield _mean(f"`vmap` of conditionals of {sizes}", batches, "faster", target)
    for low, high, target in ((2, 6, 2), (7, 16, 1), (17, 40, 1)):
        work = f"A filter of {low} to {high} states, and its gradient"
        yield _mean(work, those("filter", low=low, high=high), "faster", target)
    low_rank = those("low_rank_log_prob", ["jit", "grad"])
    yield _mean("Low-rank `log_prob` and its gradient", low_rank, "faster", 1.5)
    yield _mean("The first compiled call", those(), "within", 2, first_calls)
    large = those(low=200)
    yield _mean("Compiled, from 200 variables", large, "faster", None)
    yield _mean("Eager, from 200 variables", those("", ["eager"], 200), "faster", None)
    yield _mean("Eager, up to 64 variables", those("", ["eager"], high=64), "within", 2)


def _one_more_reading_each_time(calls, n=350):
    x, rng = np.linspace(0, 10, n), np.random.default_rng(0)
    K = np.exp(-np.abs(x[:, None] - x))
    order = np.concatenate([rng.permutation(n), rng.integers(n, size=calls)])
    start = time.perf_counter()
    for count in range(1, calls + 1):
        seen = order[:count]
        variances = sx.variance(sx.observe(0 * x, K, seen, np.sin(x[seen]), 0.1)[1])
    seconds = time.perf_counter() - start
    S = K[np.ix_(seen, seen)] + 0.1 * np.eye(calls)
    assert_same(variances, 1 - np.sum(K[seen] * np.linalg.solve(S, K[seen]), axis=0))
    return seconds


def growing_data():
    for calls, target in ((100, 10), (1000, None)):
        seconds, peak = isolated(_one_more_reading_each_time, calls)
        work = (
            f"{calls} eager updates of 350 variables, with one more reading each time"
        )
        yield Row(work, seconds, kind="under", target=target)
        yield Row(f"{work}: peak memory", peak, unit="GB")


def run(seed):
    rng, rows = np.random.default_rng(seed), []
    for name, make, way, n, bits in list(_cells(rng)):
        rows.append(cell(name, make(n), way, n, bits, rng))
        print(f"{rows[-1].work}, {way}, n = {n}: {rows[-1].figure:.2f}×", flush=True)
    yield from rows
    yield from summary(rows)
    yield from growing_data()
