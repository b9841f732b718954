"""A Poisson count in each cell of a square grid, whose log rate is a level plus a field
with precision `τ (L + κ I)`. Each run gives the Laplace evidence and its gradient. It
starts from the mode of the run before, whose parameters differ by 0.03 each, as in an
optimiser's last steps. With κ fixed, each library finds the prior's determinant
beforehand. With κ free, TMB uses its `normalize`. TMB is Debian's, on OpenBLAS; that
build has no METIS ordering. Only schurx checks its input.
"""

import contextlib
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.ndimage
from jax.scipy.stats import poisson

import schurx as sx
from tests import graphs

from .harness import Row, assert_same, compiled, timed

HERE = Path(__file__).parent
GROUND = 0.1
CENTRE = np.array([1.0, 0.5, np.log(GROUND)])


def counts_of(side):
    rng = np.random.default_rng(0)
    field = scipy.ndimage.gaussian_filter(rng.normal(size=(side, side)), 2)
    return rng.poisson(np.exp(1 + 0.5 * field / field.std())).ravel()


def evidence_and_mode(p, start, y, fixed, edges):
    """The field is held at unit τ, so that a fixed precision keeps its factor."""
    scale = jnp.exp(-p[1] / 2)
    Q = fixed or sx.graph_precision(edges, ground=jnp.exp(p[2]))

    def log_likelihood(field):
        return poisson.logpmf(y, jnp.exp(p[0] + scale * field))

    mode, _, evidence = sx.laplace(
        0, sx.inv(Q), None, log_likelihood, start=start / scale
    )
    return evidence, scale * mode


def has_tmb():
    probe = ["Rscript", "-e", "library(TMB)"]
    found = shutil.which("Rscript")
    return found and not subprocess.run(probe, capture_output=True).returncode


def build(folder):
    shutil.copy(HERE / "laplace.cpp", folder)
    command = ["Rscript", "-e", "TMB::compile('laplace.cpp', '-O2')"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


@contextlib.contextmanager
def tmb(folder, y, edges, count):
    """A function from parameters to TMB's evidence and gradient, and its seconds."""
    np.savetxt(Path(folder, "counts.txt"), y, "%d")
    np.savetxt(Path(folder, "edges.txt"), edges, "%d")
    command, pipe = ["Rscript", HERE / "laplace.R", str(count)], subprocess.PIPE
    with subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, text=True) as R:

        def evaluate(p):
            print(*p, file=R.stdin, flush=True)
            value, *gradient, seconds = map(float, R.stdout.readline().split())
            return (value, np.array(gradient)), seconds

        yield evaluate


def compare(folder, side, count, target, repeats=7):
    (n, edges), y = graphs.grid(side, side), counts_of(side)
    Q = sx.graph_precision(edges, ground=GROUND)
    sx.explain(Q)
    given, mode = (jnp.asarray(y), sx.factorize(Q) if count < 3 else None), jnp.zeros(n)
    both = jax.value_and_grad(lambda *xs: evidence_and_mode(*xs, edges), has_aux=True)
    ours, compiling = compiled(both, CENTRE[:count], mode, *given)

    steps = np.random.default_rng(1).choice([-0.03, 0.03], (repeats + 1, count))
    our_times, their_times = [], []
    with tmb(folder, y, edges, count) if folder else contextlib.nullcontext() as theirs:
        for p in CENTRE[:count] + np.cumsum(steps, axis=0):
            ((value, mode), gradient), seconds = timed(
                lambda p=p, mode=mode: ours(p, mode, *given)
            )
            our_times.append(seconds)
            if theirs:
                time.sleep(0.2)  # BLAS threads spin for a while after a call.
                reference, seconds = theirs(p)
                assert_same((value, gradient), reference, 1e-6)
                their_times.append(seconds)
                time.sleep(0.2)
    work = f"Grid of {n:,}, κ {'free' if count > 2 else 'fixed'}: evidence and gradient"
    row = Row(work, statistics.median(our_times[1:]), compile_seconds=compiling)
    if folder:
        row.peer, row.theirs = "TMB", statistics.median(their_times[1:])
        row.target = target
    return row


def run():
    with tempfile.TemporaryDirectory() as folder:
        if has_tmb():
            build(folder)
        else:
            print("TMB is absent, so schurx runs alone. Install Debian's r-cran-tmb.")
            folder = None
        for side, target in ((100, 1), (316, 1.5)):
            for count in (2, 3):
                yield compare(folder, side, count, target)
