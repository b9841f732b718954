"""Timing, memory and the record of one comparison."""

import dataclasses
import functools
import multiprocessing
import pickle
import resource
import statistics
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

jax.config.update("jax_enable_x64", True)


@dataclasses.dataclass
class Row:
    """One measured figure and its target.

    `kind` says how `ours` and `theirs` are compared with `target`:
    "faster" wants theirs / ours >= target, "within" wants ours / theirs <= target,
    and "under" wants ours <= target. A row with no target is only reported.
    """

    work: str
    ours: float
    peer: str | None = None
    theirs: float | None = None
    kind: str = "faster"
    target: float | None = None
    unit: str = "s"
    compile_seconds: float | None = None
    cell: dict | None = None
    """The way and size of one of many cells, which are charted and not listed."""

    @property
    def figure(self):
        if self.theirs is None:
            return self.ours
        ratio = self.theirs / self.ours
        return ratio if self.kind == "faster" else 1 / ratio

    @property
    def margin(self):
        """Above 1 when the target is met."""
        if self.target is None:
            return None
        ratio = self.figure / self.target
        return ratio if self.kind == "faster" else 1 / ratio


def compiled(function, *args):
    """The executable of `jit(function)`, and the seconds to trace and compile it."""
    start = time.perf_counter()
    executable = jax.jit(function).lower(*args).compile()
    return executable, time.perf_counter() - start


def timed(call):
    """The result of one call, and its seconds."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - start


def race(calls, *, repeats=7, rtol=1e-8, partial=()):
    """Median seconds of each call in a dict, after checking that they agree.

    The calls take turns, so that a drift in the machine's speed touches all alike.
    Those named in `partial` do only part of the job, and their caller checks them.
    """
    first, *others = (
        timed(call)[0] for name, call in calls.items() if name not in partial
    )
    for other in others:
        assert_same(first, other, rtol)
    seconds = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            # BLAS threads spin for a while after a call and would slow the next one.
            time.sleep(0.2)
            seconds[name].append(timed(call)[1])
    return {name: statistics.median(values) for name, values in seconds.items()}


def versus(work, programs, args, target):
    """Rows for `programs["schurx"]` against the other JAX functions in that dict."""
    args = tuple(args)
    built = {name: compiled(function, *args) for name, function in programs.items()}
    times = race({name: functools.partial(built[name][0], *args) for name in built})
    ours = times.pop("schurx")
    for peer, theirs in times.items():
        yield Row(work, ours, peer, theirs, "faster", target, "s", built["schurx"][1])


def assert_same(ours, theirs, rtol=1e-8):
    """Each array agrees to `rtol` of its largest entry."""
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        atol = rtol * np.max(np.abs(b))
        np.testing.assert_allclose(a, b, rtol=0, atol=atol, equal_nan=False)


def _with_peak(function, args):
    result = function(*args)
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def isolated(function, *args):
    """Run a top-level function in a new process: its result and peak resident GB."""
    # A fork server's children start small, so they inherit no high-water mark.
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(_with_peak, function, args).result()


def in_pytorch(name, *args, repeats=3):
    """A function of `torch_peers`, in its own environment: its result and seconds."""
    here = Path(__file__).parent
    command = [here.parent / ".venv-torch/bin/python", "-P", here / "torch_peers.py"]
    request = pickle.dumps((name, args, repeats))
    reply = subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True)
    return pickle.loads(reply.stdout)
