"""Every structure as a function of a scalar t near 1, beside its NumPy matrix."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import graphs
import jax.numpy as jnp
import lineax as lx
import numpy as np
import scipy.linalg
from support import dense_chain, dense_kronecker_sum, diagonal, normal, spd

import schurx as sx
from schurx.testing import OPERATIONS


class Structure(NamedTuple):
    build: Callable
    matrix: Callable
    operations: tuple = OPERATIONS


def like(t, array):
    return jnp.asarray(array, t.dtype)


def dense(n, seed=0):
    A, B = spd(n, seed), spd(n, seed + 1)
    return Structure(lambda t: like(t, A) + t**2 * like(t, B), lambda t: A + t**2 * B)


def independent(n):
    d = 1 + np.arange(n) / n
    return Structure(lambda t: diagonal(like(t, d) ** t), lambda t: np.diag(d**t))


def toeplitz(n):
    column = 0.6 ** np.arange(n)
    return Structure(
        lambda t: sx.Toeplitz(like(t, column) ** t),
        lambda t: scipy.linalg.toeplitz(column**t),
    )


def low_rank(base, weight=1.0, seed=0):
    U = normal(len(base.matrix(1.0)), 2, seed=seed) / 2
    return Structure(
        lambda t: sx.LowRankUpdate(base.build(t), like(t, U) + t / 4, weight * t),
        lambda t: base.matrix(t) + weight * t * (U + t / 4) @ (U + t / 4).T,
    )


def stack(count, size):
    blocks, eye = np.stack([spd(size, seed) for seed in range(count)]), np.eye(size)
    return Structure(
        lambda t: sx.BlockDiag(like(t, blocks) + t**2 * like(t, eye)[None]),
        lambda t: scipy.linalg.block_diag(*(blocks + t**2 * eye)),
    )


def chain(steps, size):
    blocks = np.stack([spd(size, seed) + np.eye(size) for seed in range(steps)])
    below = 0.2 * normal(steps - 1, size, size)
    return Structure(
        lambda t: sx.BlockTriDiag(t**2 * like(t, blocks), t * like(t, below)),
        lambda t: dense_chain(t**2 * blocks, t * below),
    )


def state_space(steps, size):
    F, P0 = 0.6 * normal(steps - 1, size, size), spd(size)
    Q = np.stack([spd(size, seed) for seed in range(steps - 1)])

    def matrix(t):
        lower = np.pad(scipy.linalg.block_diag(*(t * F)), ((size, 0), (0, size)))
        response = np.linalg.inv(np.eye(steps * size) - lower)
        return response @ scipy.linalg.block_diag(P0 / t, *(t**2 * Q)) @ response.T

    return Structure(
        lambda t: sx.StateSpace(t * like(t, F), t**2 * like(t, Q), like(t, P0) / t),
        matrix,
    )


def graph(*sides, ground=1.0):
    n, edges = graphs.grid(*sides)
    weights = np.linspace(0.5, 1.5, len(edges))
    return Structure(
        lambda t: sx.graph_precision(edges, like(t, weights) ** t, ground=ground * t),
        lambda t: graphs.laplacian(n, edges, weights**t, ground * t).toarray(),
    )


def sparse(*sides):
    n, edges = graphs.grid(*sides)
    Q = graphs.laplacian(n, edges, ground=1.0)
    return Structure(
        lambda t: t**2 * sx.Sparse(Q.astype(t.dtype)), lambda t: t**2 * Q.toarray()
    )


def kernel(n):
    x = np.arange(n) + 0.2 * normal(n)
    return Structure(
        lambda t: sx.KernelOperator(lambda a, b: t / (t + (a - b) ** 2), like(t, x)),
        lambda t: t / (t + (x[:, None] - x) ** 2),
    )


def combined(ours, theirs):
    """A way to make one structure of others, from what each side does to matrices."""

    def combine(*parts):
        return Structure(
            lambda t: ours(*(part.build(t) for part in parts)),
            lambda t: theirs(*(part.matrix(t) for part in parts)),
        )

    return combine


def through_functions(A):
    product = lx.FunctionLinearOperator(lambda v: A @ v, A[0])
    return product @ product / 2 + diagonal(jnp.diag(A))


def given_the_first_two(A):
    zero = jnp.zeros(len(A), A.dtype)
    return sx.conditional(zero, A, [0, 1], zero[:2])[1]


inverse = combined(sx.inv, np.linalg.inv)
blocks = combined(sx.BlockDiag, scipy.linalg.block_diag)
kronecker = combined(sx.Kronecker, lambda *parts: functools.reduce(np.kron, parts))
kronecker_sum = combined(sx.KroneckerSum, dense_kronecker_sum)
plus = combined(lambda A, B: A + B, np.add)
transformed = combined(sx.cov_transform, lambda J, K: J @ K @ J.T)
factorized = combined(sx.factorize, np.asarray)
algebra = combined(through_functions, lambda A: A @ A / 2 + np.diag(np.diag(A)))
conditioned = combined(
    given_the_first_two, lambda K: np.linalg.inv(np.linalg.inv(K)[2:, 2:])
)
intrinsic = combined(sx.intrinsic, lambda Q: np.linalg.pinv(Q, 1e-10, hermitian=True))
iterative = combined(lambda A: sx.Iterative(A, rank=4), np.asarray)


def noisy(base):
    eye = np.eye(len(base.matrix(1.0)))
    return Structure(
        lambda t: sx.add_noise(base.build(t), t / 2),
        lambda t: base.matrix(t) + t / 2 * eye,
    )


def observed(prior):
    n = len(prior.matrix(1.0))
    read = np.arange(n) % 3 == 0

    def build(t):
        zero = jnp.zeros(n, t.dtype)
        return sx.observe(zero, prior.build(t), np.flatnonzero(read), zero[read], t)[1]

    def matrix(t):
        return np.linalg.inv(np.linalg.inv(prior.matrix(t)) + np.diag(read / t))

    return Structure(build, matrix)


def kriged(prior):
    """`observed`, with an unknown mean."""
    n = len(prior.matrix(1.0))
    read, ones = np.arange(n) % 3 == 0, np.ones(n)

    def build(t):
        cov = prior.build(t) + sx.flat(like(t, ones))
        return sx.observe(0, cov, np.flatnonzero(read), like(t, ones[read]), t)[1]

    def matrix(t):
        Q = np.linalg.inv(prior.matrix(t))
        improper = Q - np.outer(Q @ ones, Q @ ones) / Q.sum()
        return np.linalg.inv(improper + np.diag(read / t))

    return Structure(build, matrix)


def given_the_first_two_by_blocks(A):
    return sx.predict(A[2:, 2:], A[2:, :2], A[:2, :2], 0 * A[0, :2])[1]


def second_order_walk(n):
    D, weights = np.diff(np.eye(n), 2, axis=0), np.linspace(20, 60, n - 2)
    lines = np.vander(np.arange(n), 2)

    def build(t):
        rows = sx.Sparse(D.T.astype(t.dtype))
        Q = sx.cov_transform(rows, diagonal(like(t, weights) ** t))
        return sx.intrinsic(Q, null_space=lines)

    return Structure(
        build, lambda t: np.linalg.pinv(D.T * weights**t @ D, 1e-10, hermitian=True)
    )


def without(structure, *prefixes):
    kept = tuple(name for name in OPERATIONS if not name.startswith(prefixes))
    return structure._replace(operations=kept)


GRID = kronecker(dense(3), dense(4, 2))
LATTICE = kronecker_sum(dense(3), dense(4, 2))
DENSITIES = ("logdet", "log_prob", "masked_log_prob", "posterior_log_prob", "kl")
INVERSES = ("lineax", "solve", "inverse_variance", "leave_one_out", *DENSITIES)
predicted = combined(
    given_the_first_two_by_blocks, lambda K: np.linalg.inv(np.linalg.inv(K)[2:, 2:])
)
STRUCTURES = {
    "small": dense(4),
    "dense": dense(34),
    "diagonal": independent(34),
    "low rank": low_rank(low_rank(independent(34)), -0.02, seed=1),
    "low rank over dense": low_rank(dense(18)),
    "low rank over Toeplitz": low_rank(toeplitz(18)),
    "precision": inverse(dense(34)),
    "noisy precision": noisy(inverse(low_rank(independent(18)))),
    "factorized": factorized(dense(18)),
    "lineax algebra": algebra(dense(18)),
    "conditional": conditioned(dense(20)),
    "posterior of a grid": observed(GRID),
    "posterior with a flat mean": kriged(dense(18)),
    "prediction": predicted(dense(20)),
    "BlockDiag": stack(6, 3),
    "BlockTriDiag": chain(9, 2),
    "chain precision": inverse(chain(9, 2)),
    "StateSpace": state_space(9, 2),
    "smoothed chain": observed(state_space(9, 2)),
    "readings of chains": noisy(
        plus(
            transformed(stack(6, 3), plus(state_space(6, 3), stack(6, 3))),
            state_space(6, 3),
        )
    ),
    "Toeplitz": toeplitz(18),
    "Kronecker": GRID,
    "Kronecker and noise": noisy(GRID),
    "KroneckerSum": LATTICE,
    "lattice precision": inverse(LATTICE),
    "Sparse": sparse(3, 6),
    "graph precision": inverse(graph(3, 6)),
    # They have no inverse, and their densities are taken on a subspace.
    "intrinsic": without(intrinsic(graph(3, 6, ground=0.0)), *INVERSES),
    "second-order walk": without(second_order_walk(14), *INVERSES),
    "KernelOperator": kernel(18),
    # Its determinants, and the derivatives of its draws, are estimates.
    "Iterative": without(
        iterative(noisy(kernel(18))), "log_evidence", "sample", "root", *DENSITIES
    ),
    "Kronecker of structures": kronecker(toeplitz(3), low_rank(independent(6))),
    "BlockDiag of structures": blocks(toeplitz(5), GRID, inverse(dense(3))),
    "KroneckerSum of a Kronecker": kronecker_sum(
        kronecker(dense(2), dense(3, 2)), dense(3, 4)
    ),
    "sum of unlike structures": plus(toeplitz(12), GRID),
    "transformed Toeplitz": transformed(independent(18), toeplitz(18)),
}
