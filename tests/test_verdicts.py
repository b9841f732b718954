"""The verdict on a problem, and its answer, do not depend on its size or structure.

Three variables, of which the first two are read, are padded with independent unit
variables and readings of those. The problems share their shapes, so one compiled
program serves them all.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.experimental.sparse import BCOO
from support import diagonal
from tiers import sampled

import schurx as sx

# The (variables, readings) on each side of every size at which a kernel changes.
THRESHOLDS = {
    "8 variables": [(8, 4), (9, 4)],
    "8 readings": [(24, 8), (24, 9)],
    "64 readings": [(100, 64), (100, 65)],
    "tall, by 64 readings": [(24, 64), (24, 65)],
    "tall, by twice the variables": [(40, 80), (40, 81)],
    "128 variables": [(128, 4), (129, 4)],
    "256 variables": [(256, 4), (257, 4)],
    "256 readings": [(324, 256), (324, 257)],
    "1024 variables": [(1024, 4), (1025, 4)],
    "2048 variables": [(2048, 4), (2049, 4)],
    "4096 variables": [(4096, 4), (4097, 4)],
}


def core(rho, other=None, last=1.0):
    return np.array(
        [[1, rho, 0], [rho if other is None else other, 1, 0], [0, 0, last]]
    )


class Case(NamedTuple):
    """`prior` is a covariance or a precision, as its holder takes it."""

    prior: np.ndarray = core(0.5)
    noise: np.ndarray = np.diag([0.5, 0.25, 1])
    y: tuple = (1.0, -0.5)
    # Results that must be refused, and results for which either verdict is right.
    refused: tuple = ()
    either: tuple = ()
    forms: tuple = ("covariance", "precision")


ALL, EXACT = ("mean", "variance", "evidence"), np.diag([0.0, 0, 1])
# The covariance does not depend on the data, so it may outlive them.
BAD_DATA = {"refused": ("mean", "evidence"), "either": ("variance",)}
SINGULAR = {"prior": core(1.0), "forms": ("covariance",)}
PRIOR_CASES = {
    "ordinary": Case(),
    "negative noise": Case(noise=np.diag([-0.1, 0.5, 1]), refused=ALL),
    "one exact reading": Case(noise=np.diag([0, 0.5, 1])),
    "indefinite": Case(core(2.0), refused=ALL),
    "two exact readings": Case(noise=EXACT),
    # Noise of 1 makes both `K + R` and `Q + R⁻¹` definite.
    "indefinite behind noise": Case(core(1.2), np.eye(3), refused=ALL),
    "asymmetric": Case(core(0.5, 0.2), refused=ALL),
    "asymmetric behind noise": Case(
        core(0.5, 0.2), np.diag([1e7, 1e7, 1]), refused=ALL
    ),
    "an unread variance is negative": Case(
        core(0.5, last=-1), refused=("mean", "variance"), either=("evidence",)
    ),
    "singular with noise": Case(**SINGULAR),
    "NaN data": Case(y=(np.nan, 1.0), **BAD_DATA),
    "consistent exact data": Case(
        noise=EXACT, y=(1.0, 1.0), refused=("evidence",), **SINGULAR
    ),
    "contradictory exact data": Case(noise=EXACT, y=(0.0, 1.0), **SINGULAR, **BAD_DATA),
}
NOISE_CASES = {
    "correlated noise": Case(noise=core(0.3)),
    # The prior makes `K + R` definite in these two.
    "indefinite noise": Case(noise=core(1.2), refused=ALL),
    "negative noise": Case(noise=core(0.3, last=-0.1), refused=ALL),
    "singular noise": Case(noise=core(1.0), forms=("covariance",)),
    "asymmetric noise": Case(noise=core(0.3, 0.1), refused=ALL),
}


def padded(C, n):
    return jnp.eye(n).at[:3, :3].set(C)


def low_rank(C, n, width):
    return sx.LowRankUpdate(diagonal(np.ones(n)), np.eye(n, 3), C - np.eye(3))


def sparse(C, n, width):
    pattern = np.r_[[[0, 1], [1, 0]], np.c_[np.arange(n), np.arange(n)]]
    values = jnp.r_[C[0, 1], C[1, 0], jnp.diag(C), np.ones(n - 3)]
    matrix = BCOO((values, pattern), shape=(n, n))
    matrix.indices = pattern  # BCOO would trace them.
    return sx.Sparse(matrix)


def chain(C, n, width):
    middle, below = jnp.r_[jnp.diag(C), np.ones(n - 3)], jnp.zeros(n - 1)
    return sx.BlockTriDiag(
        middle[:, None, None], below.at[0].set(C[1, 0])[:, None, None]
    )


def toeplitz(C, n, width):
    return sx.Toeplitz(jnp.zeros(n).at[0].set(1).at[-1].set(C[0, 1]))


def kronecker(C, n, width):
    return sx.Kronecker(np.eye(n // width), padded(C, width))


def kronecker_sum(C, n, width):
    half = 0.5 * np.eye(width)
    return sx.KroneckerSum(0.5 * np.eye(n // width), padded(C, width) - half)


def is_symmetric(C):
    return np.array_equal(C, C.T)


class Holder(NamedTuple):
    """`build(core, n, width)`. A grid repeats the core in each row of `width` cells."""

    build: Callable
    holds: Callable = lambda C: True
    second: int = 1  # Where the core's second variable lies.
    largest: int = 257


HOLDERS = {
    "dense": Holder(lambda C, n, width: padded(C, n), largest=2049),
    "BlockDiag": Holder(lambda C, n, width: sx.BlockDiag(C, np.ones((n - 3, 1, 1)))),
    "low rank": Holder(low_rank),
    "Sparse": Holder(sparse, largest=2049),
    "BlockTriDiag": Holder(chain, is_symmetric),
    "Toeplitz": Holder(
        toeplitz, lambda C: is_symmetric(C) and np.all(np.diag(C) == 1), -1, 4097
    ),
    "Kronecker": Holder(kronecker, largest=4097),
    "KroneckerSum": Holder(kronecker_sum, largest=4097),
}
FORMS = {"covariance": lambda A: A, "precision": sx.inv}


def places(holder, n):
    """The variables in the order: core, then padding."""
    order = np.arange(n)
    order[[1, holder.second]] = order[[holder.second, 1]]
    return order


def expected(case, prior_form, noise_form, spare, m):
    """The textbook answer for the core and then the `spare` padding variables."""
    C = np.linalg.inv(case.prior) if prior_form == "precision" else case.prior
    R = np.linalg.inv(case.noise) if noise_form == "precision" else case.noise
    K = scipy.linalg.block_diag(C, np.eye(spare))
    H = np.eye(3 + spare)[np.r_[0, 1, 3 + np.arange(m - 2) % spare]]
    S = H @ K @ H.T + scipy.linalg.block_diag(R, np.eye(m - 3))
    y, inverse = data(case, m), np.linalg.pinv(S, 1e-13, hermitian=True)
    gain = K @ H.T @ inverse
    return {
        "mean": gain @ y,
        "variance": np.diag(K - gain @ H @ K),
        "evidence": -0.5 * (y @ inverse @ y + np.linalg.slogdet(2 * np.pi * S)[1]),
    }


def data(case, m):
    return np.r_[case.y, np.cos(np.arange(m - 2))]


def run(calls, inputs, way):
    """For each input, the results of all calls. An eager refusal gives its error."""

    def together(*args):
        return {part: x for call in calls.values() for part, x in call(*args).items()}

    def eagerly(args):
        results = {}
        for parts, call in calls.items():
            try:
                results |= call(*args)
            except ValueError as error:
                results |= dict.fromkeys(parts, error)
        return results

    if way == "eager":
        return [eagerly(args) for args in inputs]
    if way == "jit":
        compiled = jax.jit(together)
        return [compiled(*args) for args in inputs]
    batch = jax.jit(jax.vmap(together))(*map(np.stack, zip(*inputs, strict=True)))
    return [{part: batch[part][i] for part in ALL} for i in range(len(inputs))]


def faults_at(n, m, cases, prior, design, way, noise=None):
    """`prior` and `noise` are a holder's name and a form. Plain noise is a vector."""
    holder, form = HOLDERS[prior[0]], prior[1]
    noise_holder, noise_form = (HOLDERS[noise[0]], noise[1]) if noise else (None, None)
    width = next(w for w in range(4, n + 1) if n % w == 0 and w * w >= n)
    spare = np.flatnonzero(np.arange(n) % width >= 3)[:m]
    shown = places(holder, n)[np.r_[0, 1, 2, spare]]
    rows = shown[np.r_[0, 1, 3 + np.arange(m - 2) % len(spare)]]
    order = places(noise_holder, m) if noise else np.arange(m)
    H = rows[order] if design == "index" else 1.0 * (rows[order, None] == np.arange(n))

    def model(C, R, y):
        if noise:
            R = FORMS[noise_form](noise_holder.build(R, m, m))
        else:
            R = jnp.r_[jnp.diag(R), np.ones(m - 3)]
        return np.zeros(n), FORMS[form](holder.build(C, n, width)), H, y[order], R

    def moments(*args):
        mean, cov = sx.observe(*model(*args))
        return {"mean": mean[shown], "variance": sx.variance(cov)[shown]}

    calls = {
        ("mean", "variance"): moments,
        ("evidence",): lambda *args: {"evidence": sx.log_evidence(*model(*args))},
    }
    cases = {
        name: case
        for name, case in cases.items()
        if holder.holds(case.prior)
        and (not noise or noise_holder.holds(case.noise))
        and (noise_form or form) in case.forms
    }
    inputs = [(case.prior, case.noise, data(case, m)) for case in cases.values()]
    for (name, case), got in zip(cases.items(), run(calls, inputs, way), strict=True):
        for part in (part for part in ALL if part not in case.either):
            where, value = f"{n} variables, {m} readings, {name}: {part}", got[part]
            raised = isinstance(value, ValueError)
            if part in case.refused:
                if not (raised or way != "eager" and np.isnan(value).all()):
                    yield f"{where} was not refused: {np.ravel(value)[:3]}"
            elif raised:
                yield f"{where} was refused: {value}"
            else:
                answer = expected(case, form, noise_form, len(spare), m)[part]
                if not (error := np.abs(value - answer).max()) < 1e-7:
                    yield f"{where} is off by {error:.3g}"


def assert_same_on_both_sides(threshold, *problem):
    sides = THRESHOLDS[threshold]
    faults = [fault for n, m in sides for fault in faults_at(n, m, *problem)]
    assert not faults, "\n" + "\n".join(faults)


# An eager call compiles many small programs, and costs five times as much.
WAYS, DESIGNS = ("jit", "vmap", "eager", "vmap", "jit"), ("index", "matrix")


def prior_table():
    """Each structure meets each threshold in one form, and a dense one in both."""
    for (i, (threshold, sides)), (j, name), (k, form) in itertools.product(
        enumerate(THRESHOLDS.items()), enumerate(HOLDERS), enumerate(FORMS)
    ):
        n = sides[1][0]
        if n > max(HOLDERS[name].largest, 324):
            continue
        if n > 1025 and (name, form) == ("dense", "precision"):
            continue  # Inverting it for every case would take minutes.
        if name == "dense" and n <= 324:
            for d, design in enumerate(DESIGNS):
                yield threshold, name, form, design, WAYS[(i + 2 * k + d) % 5]
        elif name == "dense" or (i + j) % 2 == k:
            way = WAYS[(i + 2 * j) % 5]
            # A batch of all the cases would take gigabytes at the largest sizes.
            way = "jit" if way == "vmap" and n > 1025 else way
            yield threshold, name, form, DESIGNS[(i // 2 + j) % 2], way


def noise_table():
    """Each structure is the noise under three priors, at three thresholds."""
    thresholds = [name for name, (a, b) in THRESHOLDS.items() if a[1] != b[1]]
    thresholds += ["256 variables"]
    priors = list(itertools.product(["dense", "Kronecker", "Sparse"], FORMS))
    for j, noise in enumerate(HOLDERS):
        for i in range(6 if noise == "dense" else 3):
            form = "precision" if i == 2 and j % 2 == 0 else "covariance"
            yield (
                *(thresholds[(i + 3 * j) % 6], noise, form, *priors[(i + j) % 6]),
                *(DESIGNS[(i + j // 2) % 2], WAYS[(i + 2 * j) % 5]),
            )


@pytest.mark.parametrize(
    ("threshold", "name", "form", "design", "way"),
    sampled(
        list(prior_table()), 7, lambda threshold, *_: THRESHOLDS[threshold][0][0] < 2048
    ),
)
def test_priors(threshold, name, form, design, way):
    cases = PRIOR_CASES
    if THRESHOLDS[threshold][0][0] >= 2048 and form == "precision":
        # Noise that varies by cell may cost a dense factorisation for each case.
        cases = {key: cases[key] for key in ("one exact reading", "indefinite")}
    assert_same_on_both_sides(threshold, cases, (name, form), design, way)


@pytest.mark.parametrize(
    ("threshold", "noise", "noise_form", "name", "form", "design", "way"),
    sampled(list(noise_table()), 2),
)
def test_noise(threshold, noise, noise_form, name, form, design, way):
    assert_same_on_both_sides(
        threshold, NOISE_CASES, (name, form), design, way, (noise, noise_form)
    )


@pytest.mark.parametrize("name", HOLDERS)
def test_each_structure_holds_the_core_and_its_padding(name):
    holder, order = HOLDERS[name], places(HOLDERS[name], 8)
    held = jax.jit(lambda C: sx.add_noise(holder.build(C, 8, 8), 0.0).as_matrix())
    wanted = scipy.linalg.block_diag(core(0.5), np.eye(5))
    np.testing.assert_allclose(held(core(0.5))[np.ix_(order, order)], wanted, 0, 1e-14)
