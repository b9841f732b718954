"""Symmetric block-tridiagonal matrices: the precisions of Markov chains."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._core import rules
from .._core.algebra import add
from .._core.evidence import Evidence, Update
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
from .posterior import Posterior, update_by_mask, update_in_data_space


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

    def is_batched(self) -> bool:
        return self.chain.diagonal.ndim > 3

    def matmul(self, x: Columns) -> Columns:
        return _matmul(self.chain, x)

    def transpose(self) -> Operator:
        return self.holding(self.chain.diagonal.mT, self.chain.below)

    def diagonal(self) -> Vector:
        return block_tridiag.diagonal(self.chain.diagonal)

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

        def attempt(chain: Chain) -> tuple[Blocks, Array]:
            whiteners = block_tridiag.factorise(chain)
            solve = functools.partial(_solve, chain, whiteners)
            return whiteners, clears_round_off(solve, magnitude)

        valid = self.verify_symmetric()
        if need is not Need.SEMIDEFINITE:
            frozen, found = attempt(chain)
            valid *= require(found, NOT_DEFINITE)
            return ChainFactor(jnp.zeros_like(own), self.chain, frozen, valid)
        frozen, level, found = least_jitter(
            lambda level: attempt(_add_diagonal(chain, level * magnitude)),
            jnp.asarray(8 * roundoff.epsilon(self.dtype), self.dtype),
        )
        valid *= require(found, NOT_SEMIDEFINITE)
        jitter = level * magnitude
        return ChainFactor(jitter, _add_diagonal(self.chain, jitter), frozen, valid)

    def plan(self) -> str:
        length, size = self.chain.diagonal.shape[-3:-1]
        return f"block Cholesky along T = {length} blocks of size d = {size}, O(Td³)"


def _matmul(chain: Chain, x: Columns) -> Columns:
    return block_tridiag.matmul(chain, _series(chain, x)).reshape(x.shape)


def _solve(chain: Chain, whiteners: Blocks, rhs: Columns) -> Columns:
    return block_tridiag.solve(chain, whiteners, _series(chain, rhs)).reshape(rhs.shape)


class ChainFactor(JitteredFactor):
    chain: Chain
    """With the jitter added."""
    frozen: Blocks
    valid: Scalar

    @property
    def magnitude(self) -> Vector:
        return block_tridiag.diagonal(self.chain.diagonal) - self.jitter

    @property
    def _live(self) -> tuple[Chain, Blocks]:
        return self.chain, block_tridiag.live_factor(self.chain, self.frozen)

    def solve(self, rhs: Columns) -> Columns:
        product = functools.partial(_matmul, self.chain)
        solve = functools.partial(_solve, self.chain, self.frozen)
        return self.valid * implicit_solve(product, solve, rhs)

    def logdet(self) -> Scalar:
        return self.valid * block_tridiag.logdet(self.chain, self.frozen)

    def inverse_diagonal(self) -> Vector:
        inverse = block_tridiag.selected_inverse(*self._live)
        return self.valid * block_tridiag.diagonal(inverse.diagonal)

    def sandwich(self, other: Chain, seen: Series) -> Vector:
        """`diag(other S A⁻¹ S other)` for the diagonal `S` of `seen`."""
        return self.valid * block_tridiag.sandwich(*self._live, other, seen).ravel()

    def _white(self, key: PRNGKeyArray, count: int) -> Series:
        shape = (*self.chain.diagonal.shape[:2], count)
        return self.valid * jax.random.normal(key, shape, self.jitter.dtype)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        draws = block_tridiag.root_matmul(*self._live, self._white(key, count))
        return (self.magnitude > 0)[:, None] * lax.collapse(draws, 0, 2)

    def draw_inverse(self, key: PRNGKeyArray, count: int) -> Columns:
        draws = block_tridiag.solve_upper(*self._live, self._white(key, count))
        return lax.collapse(draws, 0, 2)


class ChainPosterior(Posterior):
    """The posterior of a block-tridiagonal covariance `K` under blockwise noise."""

    def _explained(self) -> Vector:
        assert isinstance(self.prior, BlockTriDiag)
        assert isinstance(self.innovation, ChainFactor)
        seen = self._seen(jnp.ones((self.keep.size, 1), self.dtype))
        chain = self.prior.chain
        explained = self.innovation.sandwich(chain, _series(chain, seen))
        return self.keep.take(explained)


@rules.updates.register(BlockTriDiag, priority=10)
def _update(prior: BlockTriDiag, evidence: Evidence) -> Update | None:
    picked, noise = evidence.selection, evidence.noise
    if picked is None or picked.index is not None:
        return update_by_mask(prior, evidence)
    if noise is not None and not isinstance(add(prior, noise), BlockTriDiag):
        return None
    return update_in_data_space(prior, evidence, ChainPosterior)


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
    times = block_tridiag.times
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
    return factor.valid * block_tridiag.inverse_trace(a.chain, factor.frozen, b.chain)
