"""Symmetric block-tridiagonal matrices: the precisions of Markov chains."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._core import rules
from .._core.factor import (
    NOT_DEFINITE,
    NOT_SEMIDEFINITE,
    NOT_SYMMETRIC,
    Columns,
    Need,
    Scalar,
    Vector,
    implicit_solve,
)
from .._core.inputs import VectorLike, as_array, common_dtype, expect_shape
from .._core.operator import Operator
from .._core.refusal import require
from .._core.selection import Mask, Selection
from .._numerics import block_tridiag, dense, roundoff
from .._numerics.block_tridiag import Blocks, Chain, Series, earlier
from .._numerics.refinement import clears_round_off, least_jitter
from .block_diag import blocks_of
from .block_diag.combine import square_blocks_of
from .block_diag.layout import Layout
from .block_diag.operator import each
from .jittered import JitteredFactor


def _series(chain: Chain, x: Columns) -> Series:
    return x.reshape(*chain.diagonal.shape[:2], x.shape[1])


def _add_diagonal(chain: Chain, values: Vector) -> Chain:
    values = values.reshape(chain.diagonal.shape[:2])
    return Chain(jax.vmap(dense.add_diagonal)(chain.diagonal, values), chain.below)


class BlockTriDiag(Operator):
    """A symmetric matrix of T × T blocks, nonzero on and next to the diagonal.

    It is the precision of a Markov chain of T states of size d, so conditioning
    `inv(BlockTriDiag(...))` is Kalman smoothing. Solves, the log-determinant, all
    variances and draws cost O(Td³), with pins or noisy readings too.

    Args:
        diagonal: The symmetric blocks on the diagonal, `(T, d, d)`.
        sub_diagonal: The blocks below it, `(T − 1, d, d)`.

    Examples:
        >>> import schurx as sx
        >>> walk = sx.BlockTriDiag([[[1]], [[2]], [[1]]], [[[-1]], [[-1]]])
        >>> mean, cov = sx.conditional([0, 0, 0], sx.inv(walk), [0, 2], [0, 1])
        >>> mean.round(6).tolist(), sx.variance(cov).round(6).tolist()
        ([0.5], [0.5])
    """

    chain: Chain

    def __init__(self, diagonal: VectorLike, sub_diagonal: VectorLike):
        dtype = common_dtype(diagonal, sub_diagonal)
        blocks = as_array(diagonal, "diagonal", dtype, (None, None, None))
        length, size, _ = blocks.shape
        expect_shape(blocks.shape, (max(length, 1), max(size, 1), size), "diagonal")
        below = as_array(sub_diagonal, "sub_diagonal", dtype, (length - 1, size, size))
        self.chain = Chain(blocks, jnp.concatenate([below, jnp.zeros_like(blocks[:1])]))

    def holding(self, diagonal: Blocks, below: Blocks) -> "BlockTriDiag":
        return eqx.tree_at(lambda old: old.chain, self, Chain(diagonal, below))

    @property
    def layout(self) -> Layout:
        length, size = self.chain.diagonal.shape[-3:-1]
        return Layout(((0, length),), (size,))

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.size, self.layout.size

    @property
    def dtype(self) -> np.dtype:
        return self.chain.diagonal.dtype

    def matmul(self, x: Columns) -> Columns:
        return block_tridiag.matmul(self.chain, _series(self.chain, x)).reshape(x.shape)

    def transpose(self) -> Operator:
        return self.holding(self.chain.diagonal.mT, self.chain.below)

    def diagonal(self) -> Vector:
        return block_tridiag.diagonal(self.chain)

    def block(self, rows: Selection, columns: Selection) -> Float[Array, "r c"]:
        (diagonal, below), size = self.chain, self.layout.sizes[0]
        s, i = jnp.divmod(rows.indices()[:, None], size)
        t, j = jnp.divmod(columns.indices(), size)
        near = [diagonal[t, i, j], below[t, i, j], below[s, j, i]]
        return jnp.select([s == t, s == t + 1, s == t - 1], near)

    def scaled(self, scalar: Scalar) -> Operator:
        return self.holding(*(scalar * blocks for blocks in self.chain))

    def masked(self, mask: Mask) -> Operator:
        keep = _series(self.chain, mask.keep[:, None])
        identity = jnp.eye(keep.shape[1], dtype=self.dtype)
        return self.holding(
            jnp.where(keep & keep.mT, self.chain.diagonal, identity),
            jnp.where(earlier(keep) & keep.mT, self.chain.below, 0),
        )

    def verify_symmetric(self, rows: Selection | None = None) -> Scalar:
        blocks = self.chain.diagonal
        size = self.magnitude().reshape(blocks.shape[:2])
        symmetric = jax.vmap(roundoff.is_symmetric)(blocks, blocks.mT, size, size)
        return require(symmetric, NOT_SYMMETRIC)

    def factor(self, need: Need) -> "ChainFactor":
        chain, own = lax.stop_gradient((self.chain, self.magnitude()))
        magnitude = roundoff.positive_or_one(own)

        def attempt(chain: Chain) -> tuple[Chain, Array]:
            lower = block_tridiag.cholesky(chain)
            return lower, clears_round_off(lambda b: _solve(lower, b), magnitude)

        valid = self.verify_symmetric()
        if need is not Need.SEMIDEFINITE:
            lower, found = attempt(chain)
            valid *= require(found, NOT_DEFINITE)
            return ChainFactor(jnp.zeros_like(own), self.chain, lower, valid)
        lower, level, found = least_jitter(
            lambda level: attempt(_add_diagonal(chain, level * magnitude)),
            jnp.asarray(8 * roundoff.epsilon(self.dtype), self.dtype),
        )
        valid *= require(found, NOT_SEMIDEFINITE)
        return ChainFactor(level * magnitude, self.chain, lower, valid)

    def plan(self) -> str:
        length, size = self.chain.diagonal.shape[-3:-1]
        return f"block Cholesky along T = {length} blocks of size d = {size}, O(Td³)"


def _solve(lower: Chain, rhs: Columns) -> Columns:
    return block_tridiag.solve_cholesky(lower, _series(lower, rhs)).reshape(rhs.shape)


class ChainFactor(JitteredFactor):
    chain: Chain
    frozen: Chain
    valid: Scalar

    @property
    def magnitude(self) -> Vector:
        return jnp.abs(block_tridiag.diagonal(self.chain))

    @property
    def lower(self) -> Chain:
        return block_tridiag.live_factor(self.chain, self.frozen)

    def solve(self, rhs: Columns) -> Columns:
        def product(x: Columns) -> Columns:
            return block_tridiag.matmul(self.chain, _series(self.chain, x)).reshape(
                x.shape
            )

        return self.valid * implicit_solve(
            product, lambda b: _solve(self.frozen, b), rhs
        )

    def logdet(self) -> Scalar:
        return self.valid * block_tridiag.logdet(self.chain, self.frozen)

    def inverse_diagonal(self) -> Vector:
        return self.valid * block_tridiag.diagonal(
            block_tridiag.selected_inverse(self.lower)
        )

    def _white(self, key: PRNGKeyArray, count: int) -> Series:
        shape = (*self.chain.diagonal.shape[:2], count)
        return self.valid * jax.random.normal(key, shape, self.jitter.dtype)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        draws = block_tridiag.lower_matmul(self.lower, self._white(key, count))
        return (self.magnitude > 0)[:, None] * lax.collapse(draws, 0, 2)

    def draw_inverse(self, key: PRNGKeyArray, count: int) -> Columns:
        draws = block_tridiag.solve_lower(self.lower, self._white(key, count), True)
        return lax.collapse(draws, 0, 2)


@rules.sums.register(BlockTriDiag, Operator)
def _add(a: BlockTriDiag, b: Operator) -> Operator | None:
    if isinstance(b, BlockTriDiag):
        return (
            a.holding(*map(jnp.add, a.chain, b.chain)) if a.layout == b.layout else None
        )
    blocks = square_blocks_of(b, a.layout)
    if blocks is None:
        return None
    (added,) = each(lambda B: B.as_matrix(), blocks)
    return a.holding(a.chain.diagonal + added, a.chain.below)


@rules.congruences.register(Operator, BlockTriDiag, priority=1)
def _transform(transform: Operator, cov: BlockTriDiag) -> Operator | None:
    pulled = blocks_of(transform.transpose(), cov.layout)
    if pulled is None:
        return None
    (right,) = each(lambda J: J.as_matrix(), pulled)
    times = jax.vmap(dense.matmul)
    diagonal = jax.vmap(dense.symmetrize)(
        times(right.mT, times(cov.chain.diagonal, right))
    )
    return cov.holding(
        diagonal, times(earlier(right).mT, times(cov.chain.below, right))
    )


@rules.solve_traces.register(BlockTriDiag, BlockTriDiag)
def _solve_trace(a: BlockTriDiag, b: BlockTriDiag) -> Scalar | None:
    if a.layout != b.layout:
        return None
    factor = a.factor(Need.DEFINITE)
    return factor.valid * block_tridiag.inverse_trace(factor.lower, b.chain)
