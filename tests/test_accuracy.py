"""A seeded sweep of hard problems: each is answered accurately, or rightly refused."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import graphs
import jax
import numpy as np
import pytest
import scipy.linalg
from oracle import PLAIN, Problem, dense_problem, read
from support import (
    assert_close,
    dense_kronecker_sum,
    dense_observe,
    diagonal,
    normal,
    rbf,
    spd,
)
from tiers import sampled

import schurx as sx

pytestmark = pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
KERNELS = {
    "exponential": lambda d: np.exp(-d),
    "Matern": lambda d: (1 + 3**0.5 * d) * np.exp(-(3**0.5) * d),
    "RBF": lambda d: np.exp(-0.5 * d**2),
}
NOISES = [1, 1e-2, 1e-4, 1e-6, 1e-8, 1e-10, 1e-12]
VAGUE = [1e4, 1e8, 1e12, 1e16, 1e20]
MODES = {
    "float64": (np.float64, True),
    "float32": (np.float32, True),
    "x64 off": (np.float32, False),
}


def gram(kernel, n, span=10.0):
    x = np.linspace(0, span, n)
    return KERNELS[kernel](np.abs(x[:, None] - x))


def springs(kernel, n):
    """A precision whose field is about as smooth as the kernel."""
    step = min(1.0, 10 / n) if kernel == "exponential" else 0.5
    path = graphs.laplacian(*graphs.grid(n), 0.5 / step, 0.5 * step).toarray()
    return np.linalg.matrix_power(path, 1 + list(KERNELS).index(kernel))


def scaled(matrix, units):
    return (matrix + matrix.T) / 2 * np.outer(units, units)


def features(kernel, n, units):
    """Four inducing points, and on the diagonal what they leave over."""
    K, inducing = gram(kernel, n, 3.0), np.linspace(0.1 * n, 0.9 * n, 4).astype(int)
    inducing = np.unique(inducing)
    U = np.linalg.solve(
        np.linalg.cholesky(K[np.ix_(inducing, inducing)]), K[inducing]
    ).T
    return (1 + 1e-6 - np.sum(U**2, axis=1)) * units**2, U * units[:, None]


def sides(kernel, n, units):
    side = math.isqrt(n)
    return gram(kernel, side, 4.0), scaled(gram(kernel, side, 6.0), units[:side])


def groups(kernel, n, units):
    side = math.isqrt(n)
    block = gram(kernel, side, 4.0)
    return (np.stack([scaled(block, each) for each in units.reshape(side, side)]),)


def links(kernel, n, units):
    Q = scaled(springs("exponential", n), 1 / units)
    return np.diag(Q).copy(), np.diag(Q, -1).copy()


def lattice(kernel, n, units):
    side = springs(kernel, math.isqrt(n)) / units[0] ** 2
    return side / 2, side / 3


def weights_and_ground(kernel, n, units):
    step, unit = min(1.0, 10 / n), units[0] ** 2
    return np.full(n - 1, 0.5 / step / unit), np.full(n, 0.5 * step / unit)


def tridiagonal(middle, below):
    return np.diag(middle) + np.diag(below, -1) + np.diag(below, 1)


def dense_path(weights, ground):
    zero = 0 * ground[:1]
    return tridiagonal(ground + np.r_[weights, zero] + np.r_[zero, weights], -weights)


class Holder(NamedTuple):
    """A structure: its input arrays, its operator, and its matrix in any arithmetic."""

    arrays: Callable
    build: Callable
    assemble: Callable
    precision: bool = False
    mixes_units: bool = True
    kernels: tuple = tuple(KERNELS)


HOLDERS = {
    "dense": Holder(lambda k, n, u: (scaled(gram(k, n), u),), lambda K: K, np.asarray),
    "diagonal": Holder(
        lambda k, n, u: (u**2,), diagonal, np.diag, kernels=("exponential",)
    ),
    "Toeplitz": Holder(
        lambda k, n, u: (gram(k, n)[0] * u**2,),
        sx.Toeplitz,
        scipy.linalg.toeplitz,
        mixes_units=False,
    ),
    "Kronecker": Holder(sides, sx.Kronecker, np.kron),
    "low rank": Holder(
        features,
        lambda d, U: sx.LowRankUpdate(diagonal(d), U),
        lambda d, U: np.diag(d) + U @ U.T,
    ),
    "BlockDiag": Holder(groups, sx.BlockDiag, lambda B: scipy.linalg.block_diag(*B)),
    "precision": Holder(
        lambda k, n, u: (scaled(springs(k, n), 1 / u),), sx.inv, np.asarray, True
    ),
    "chain": Holder(
        links,
        lambda d, e: sx.inv(sx.BlockTriDiag(d[:, None, None], e[:, None, None])),
        tridiagonal,
        precision=True,
        kernels=("exponential",),
    ),
    "graph": Holder(
        weights_and_ground,
        lambda w, g: sx.inv(sx.graph_precision(graphs.grid(len(g))[1], w, ground=g)),
        dense_path,
        precision=True,
        mixes_units=False,
        kernels=("exponential",),
    ),
    "lattice": Holder(
        lattice,
        lambda A, B: sx.inv(sx.KroneckerSum(A, B)),
        dense_kronecker_sum,
        precision=True,
        mixes_units=False,
    ),
}


def design_of(design, n, m):
    rng = np.random.default_rng(m)
    if design == "index":
        return rng.permutation(n)[:m] if m <= n else rng.integers(n, size=m)
    if design == "powers":
        return np.vander(np.linspace(0, 20, m), n, increasing=True)
    if design == "random":
        return rng.normal(size=(m, n)) / n**0.5
    # Each reading interpolates between two neighbours.
    return np.maximum(0, 1 - np.abs(rng.uniform(0, n - 1, (m, 1)) - np.arange(n)))


def make(name, n, m, design, units, mode, kernel, prior, noise):
    """Readings of a smooth field, with these variances before the change of units."""
    label = (
        f"{name}, {n} variables, {m} readings by {design}, {units} units, {mode}, "
        f"{kernel} kernel, prior {prior:g}, noise {noise:g}"
    )
    holder, dtype, side = HOLDERS[name], MODES[mode][0], math.isqrt(n)
    decades = 0 if units == "equal" else 3 if dtype == np.float32 else 8
    unit = np.tile(np.logspace(-decades, decades, side), side)
    H, loc, faint = design_of(design, n, m), 0.3 * unit, noise < 1e-9
    field = loc + unit * np.sin(np.linspace(0, 10, n))
    if design != "index":
        H = H / unit
    elif decades:
        noise = noise * unit[H] ** 2
    y = read(H, field) + np.sqrt(noise) * normal(m, seed=1)

    if prior > 1 or n <= 9:
        arithmetic = "mpmath"
    elif n > 1000 or dtype == np.float32 and not faint:
        arithmetic = "float64"
    else:
        arithmetic = "longdouble"
    return Problem(
        label,
        tuple(x.astype(dtype) for x in holder.arrays(kernel, n, unit * prior**0.5)),
        *(loc.astype(dtype), H if design == "index" else H.astype(dtype)),
        *(y.astype(dtype), np.asarray(noise, dtype)),
        *(holder.assemble, holder.precision, arithmetic),
    )


def sweep(shape, values, count):
    """Run one program on `count` of the values, and report every fault."""
    name, n, m, design, _, mode = shape
    order = np.random.default_rng([n, m, len(name)]).permutation(len(values))
    problems = [make(*shape, *values[i]) for i in sorted(order[:count])]
    wide = any(p.arithmetic == "longdouble" for p in problems)
    if wide and np.finfo(np.longdouble).eps > 1e-18:
        pytest.skip("This platform's long double has no more digits than float64.")

    @jax.jit
    def results(prior, loc, H, y, noise):
        H = problems[0].H if design == "index" else H
        model = loc, HOLDERS[name].build(*prior), H, y, noise
        mean, cov = sx.observe(*model)
        return mean, sx.variance(cov), sx.log_evidence(*model)

    faults = []
    for p in problems:
        with jax.enable_x64(MODES[mode][1]):
            got = jax.device_get(results(p.prior, p.loc, p.H, p.y, p.noise))
        assert {x.dtype for x in got} == {p.y.dtype}, p.label
        faults += p.faults(*got)
    assert not faults, "\n" + "\n".join(faults)


def shapes(sizes, designs):
    """Dense priors take every design in every mode; other structures take turns."""
    modes = list(MODES)
    for (i, (n, m)), (j, name) in itertools.product(
        enumerate(sizes), enumerate(HOLDERS)
    ):
        ways = list(itertools.product(designs(n, m), modes))
        for k, (design, mode) in enumerate(ways):
            if name == "dense" or k == (5 * i + j) % len(ways):
                if name != "dense" and n > 1000:
                    design = "index"  # Thousands of structured products are slow.
                mixed = HOLDERS[name].mixes_units and (i + j // 2 + k) % 3 == i % 2
                yield name, n, m, design, "mixed" if mixed else "equal", mode


SHAPE = ("name", "n", "m", "design", "units", "mode")
SIZES = [(9, 3), (36, 30), (16, 100), (324, 30), (324, 300), (36, 2000), (2025, 2000)]
VAGUE_SIZES = [(4, 21), (4, 200), (25, 3), (25, 70), (289, 3)]


def vague_designs(n, m):
    # In mpmath a dense design on many variables would take minutes.
    return {4: ["powers", "index"], 25: ["random", "index"], 289: ["index"]}[n]


@pytest.mark.parametrize(
    SHAPE,
    sampled(
        list(shapes(SIZES, lambda n, m: ["index", "matrix"])),
        6,
        lambda name, n, m, *_: n < 1000 and m < 300,
    ),
)
def test_small_noise(name, n, m, design, units, mode):
    # The largest problems have a float64 oracle, which is sure down to 1e-8 of noise.
    noises = NOISES[:5] if n > 1000 and mode == "float64" else NOISES
    values = list(itertools.product(HOLDERS[name].kernels, [1], noises))
    count = 2 if n > 1000 else 7 if max(n, m) > 100 else len(values)
    sweep((name, n, m, design, units, mode), values, count)


@pytest.mark.parametrize(
    SHAPE,
    sampled(
        [
            shape
            for shape in shapes(VAGUE_SIZES, vague_designs)
            # Inverting a large precision in mpmath would take minutes too.
            if shape[1] < 100 or not HOLDERS[shape[0]].precision
        ],
        4,
        lambda name, n, *_: n < 100,
    ),
)
def test_vague_priors(name, n, m, design, units, mode):
    values = [("exponential", prior, 1) for prior in VAGUE]
    sweep((name, n, m, design, units, mode), values, 2 if n > 100 else len(values))


@pytest.mark.parametrize("arithmetic", ["mpmath", "longdouble", "float64"])
@pytest.mark.parametrize("H", [np.array([3, 0, 3]), normal(3, 5), normal(12, 5)])
@pytest.mark.parametrize("precision", [False, True])
def test_the_oracle_and_the_plain_methods_match_the_textbook(arithmetic, H, precision):
    K, loc, y = spd(5), normal(5), normal(len(H), seed=1)
    noise, prior = np.linspace(0.1, 1, len(H)), np.linalg.inv(K) if precision else K
    problem = Problem("", (prior,), loc, H, y, noise, np.asarray, precision, arithmetic)
    mean, cov, evidence = dense_observe(loc, K, read(H, np.eye(5)), y, np.diag(noise))
    assert problem.plain.keys() == PLAIN.keys()
    for answer in (problem.exact, *problem.plain.values()):
        assert_close(tuple(answer.values()), (mean, np.diag(cov), evidence))


@pytest.mark.parametrize("name", HOLDERS)
def test_each_structure_holds_the_matrix_that_the_oracle_uses(name):
    problem = make(name, 9, 3, "index", "equal", "float64", "exponential", 4, 1)
    matrix = problem.assemble(*problem.prior)
    operator = sx.add_noise(HOLDERS[name].build(*problem.prior), 1.0)
    expected = np.linalg.inv(matrix) if problem.precision else matrix
    assert_close(operator.as_matrix(), expected + np.eye(9))


def test_the_oracle_catches_wrong_answers():
    problem = dense_problem("easy", spd(4), [0, 2], [1, -1], 0.1, np.float32)
    mean, variance, evidence = problem.exact.values()
    sd = np.sqrt(variance)
    assert not problem.faults(mean + 0.09 * sd, 1.09 * variance, evidence + 0.09)
    faults = problem.faults(mean + 0.12 * sd, 0.88 * variance, evidence + 0.12)
    assert faults == [
        f"easy: wrong {part}: 1.2 times the limit"
        for part in ("mean", "variance", "evidence")
    ]
    [fault] = problem.faults(np.r_[np.nan, mean[1:]], variance)
    assert "wrong mean" in fault


def test_the_oracle_catches_needless_refusals_and_allows_the_others():
    nan = np.full(4, np.nan)
    for K in (spd(4), 1e20 * spd(4)):  # Only least squares solves the second.
        problem = dense_problem("", K, normal(9, 4), normal(9), 0.1, np.float64)
        faults = problem.faults(nan, nan, np.nan)
        assert len(faults) == 2
        assert all("needlessly refused" in fault for fault in faults)
    x = np.linspace(0, 1, 12)
    hopeless = dense_problem("", rbf(x), np.arange(12), x, 1e-12, np.float32)
    assert not hopeless.faults(np.nan * x, np.nan * x, np.nan)


def test_the_oracle_allows_what_rounding_the_input_would_change():
    # The second variance is 1 − ρ², which hangs on the last digits of ρ.
    rho = 1 - 2.0**-22
    problem = dense_problem("", [[1, rho], [rho, 1]], [0], [0], 1e-12, np.float32)
    mean, variance, _ = problem.exact.values()
    assert not problem.faults(mean, variance * [1, 2])
    assert problem.faults(mean, variance * [1, 20])
    assert problem.faults(mean, variance * [2, 1])
    assert "not positive" in problem.faults(mean, variance * [1, 0])[0]


def test_the_oracle_allows_a_zero_variance_under_exact_data():
    problem = dense_problem("", [[2, 1], [1, 2]], [0], [3], 0, np.float64)
    assert not problem.faults([3, 1.5], [0, 1.5])
    assert problem.faults([3, 1.5], [0, 0])
