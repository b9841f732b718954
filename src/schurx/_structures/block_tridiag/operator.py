"""Symmetric block-tridiagonal matrices: the precisions of Markov chains."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ..._core import general, rules
from ..._core.diagonal import Diagonal
from ..._core.factor import (
    Columns,
    Factor,
    Need,
    RegularisedFactor,
    Scalar,
    Vector,
    implicit_solve,
    regularise,
)
from ..._core.inputs import VectorLike, as_array, common_dtype, expect_shape
from ..._core.operator import Operator
from ..._core.refusal import Guard
from ..._core.restriction import masked
from ..._core.rows import Rows
from ..._gaussian.covariance_form import VarianceRequest
from ..._gaussian.evidence import Evidence, Update
from ..._gaussian.posterior import update_in_covariance_form
from ..._numerics import dense, roundoff
from ..._numerics.regularise import exceeds
from . import sweeps
from .sweeps import Blocks, Chain, Series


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

    blocks: Blocks
    below: Float[Array, "T-1 d d"]

    def __init__(self, diagonal: VectorLike, sub_diagonal: VectorLike):
        dtype = common_dtype(diagonal, sub_diagonal)
        blocks = as_array(diagonal, "diagonal", dtype, (None, None, None))
        length, size, _ = blocks.shape
        expect_shape(blocks.shape, (max(length, 1), max(size, 1), size), "diagonal")
        self.blocks = blocks
        self.below = as_array(
            sub_diagonal, "sub_diagonal", dtype, (length - 1, size, size)
        )

    @property
    def chain(self) -> Chain:
        return Chain(self.blocks, jnp.pad(self.below, ((0, 1), (0, 0), (0, 0))))

    @property
    def length(self) -> int:
        return self.blocks.shape[-3]

    @property
    def block_size(self) -> int:
        return self.blocks.shape[-1]

    @property
    def shape(self) -> tuple[int, int]:
        return self.length * self.block_size, self.length * self.block_size

    @property
    def dtype(self) -> np.dtype:
        return self.blocks.dtype

    def matmul(self, x: Columns) -> Columns:
        return _matmul(self.chain, x)

    def transpose(self) -> Operator:
        return self.replace(blocks=self.blocks.mT)

    def diagonal(self) -> Vector:
        return sweeps.diagonal(self.blocks)

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        (diagonal, below), size = self.chain, self.block_size
        s, i = jnp.divmod(rows.indices()[:, None], size)
        t, j = jnp.divmod(columns.indices(), size)
        near = [diagonal[t, i, j], below[t, i, j], below[s, j, i]]
        return jnp.select([s == t, s == t + 1, s == t - 1], near)

    def scaled(self, scalar: Scalar) -> Operator:
        return self.replace(blocks=scalar * self.blocks, below=scalar * self.below)

    def masked(self, mask: Rows) -> Operator:
        keep = mask.flags().reshape(self.length, self.block_size, 1)
        identity = jnp.eye(self.block_size, dtype=self.dtype)
        return self.replace(
            blocks=jnp.where(keep & keep.mT, self.blocks, identity),
            below=jnp.where(keep[1:] & keep[:-1].mT, self.below, 0),
        )

    def verify(self, need: Need, rows: Rows) -> Guard:
        blocks, size = self.blocks, self.magnitude().reshape(self.blocks.shape[:2])
        symmetric = jnp.all(
            jax.vmap(roundoff.is_symmetric)(blocks, blocks.mT, size, size)
        )
        return general.verdict(
            need, symmetric, lambda: general.has_factor(masked(self, rows.mask()))
        )

    def factor(self, need: Need) -> Factor:
        if general.may_be_indefinite(self, need):
            return super().factor(need)
        chain, own = lax.stop_gradient((self.chain, self.diagonal()))
        magnitude = roundoff.units_of(roundoff.magnitude_of(own))
        least = roundoff.least_eigenvalue(self.dtype, self.block_size)
        rounded = magnitude * general.share_rounded(self, magnitude)

        def attempt(level: Scalar) -> tuple[Blocks, Array]:
            shifted = _add_diagonal(chain, level * magnitude)
            whiteners = sweeps.factorise(shifted)
            solve = functools.partial(_solve, shifted, whiteners)
            return whiteners, exceeds(solve, rounded, least)

        symmetric = self.verify(Need.SYMMETRIC, Rows(self.shape[0]))
        frozen, level, valid = regularise(need, attempt, self.dtype)
        jitter = level * magnitude
        return ChainFactor(
            jitter, symmetric * valid, _add_diagonal(self.chain, jitter), frozen
        )

    def plan(self) -> str:
        return (
            f"block Cholesky along T = {self.length} blocks of size "
            f"d = {self.block_size}, O(Td³)"
        )


def _matmul(chain: Chain, x: Columns) -> Columns:
    return sweeps.matmul(chain, _series(chain, x)).reshape(x.shape)


def _solve(chain: Chain, whiteners: Blocks, rhs: Columns) -> Columns:
    return sweeps.solve(chain, whiteners, _series(chain, rhs)).reshape(rhs.shape)


class ChainFactor(RegularisedFactor):
    chain: Chain
    """With the jitter added."""
    frozen: Blocks

    @property
    def _live(self) -> tuple[Chain, Blocks]:
        return self.chain, sweeps.live_factor(self.chain, self.frozen)

    def solve(self, rhs: Columns) -> Columns:
        product = functools.partial(_matmul, self.chain)
        solve = functools.partial(_solve, self.chain, self.frozen)
        return self.valid * implicit_solve(product, solve, rhs)

    def logdet(self) -> Scalar:
        return self.valid * sweeps.logdet(self.chain, self.frozen)

    def inverse_diagonal(self) -> Vector:
        inverse = sweeps.selected_inverse(*self._live)
        return self.valid * sweeps.diagonal(inverse.diagonal)

    def sandwich(self, other: Chain, seen: Series) -> Vector:
        """`diag(other S A⁻¹ S other)` for the diagonal `S` of `seen`."""
        return self.valid * sweeps.sandwich(*self._live, other, seen).ravel()

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        draws = sweeps.root_matmul(
            *self._live, _series(self.chain, self.white(key, count))
        )
        present = sweeps.diagonal(self.chain.diagonal) > self.jitter
        return self.valid * present[:, None] * lax.collapse(draws, 0, 2)

    def draw_inverse(self, key: PRNGKeyArray, count: int) -> Columns:
        draws = sweeps.solve_upper(
            *self._live, _series(self.chain, self.white(key, count))
        )
        return self.valid * lax.collapse(draws, 0, 2)


@rules.updates.register(BlockTriDiag, priority=10)
def _update(prior: BlockTriDiag, evidence: Evidence) -> Update | None:
    data = evidence.by_variable()
    return None if data is None else update_in_covariance_form(prior, data)


@rules.variances.register(BlockTriDiag)
def _variances(prior: BlockTriDiag, request: VarianceRequest) -> Vector | None:
    """For a reading of each variable, with noise that keeps to the blocks."""
    form, variables = request
    rows, chain = form.evidence.rows, prior.chain
    if (
        rows is None
        or rows.index is not None
        or not isinstance(form.factor, ChainFactor)
    ):
        return None
    seen = _series(chain, rows.flags().astype(prior.dtype)[:, None])
    found = prior.diagonal() - form.factor.sandwich(chain, seen)
    if form.anchors is not None and form.evidence.variances is not None:
        found = jnp.where(form.anchors.flags(), form.read_variances(), found)
    return variables.take(found)


@rules.sums.register(BlockTriDiag, BlockTriDiag | Diagonal)
def _add(a: BlockTriDiag, b: BlockTriDiag | Diagonal) -> Operator | None:
    if isinstance(b, Diagonal):
        return a.replace(blocks=_add_diagonal(a.chain, b.diagonal()).diagonal)
    if a.block_size != b.block_size:
        return None
    return a.replace(blocks=a.blocks + b.blocks, below=a.below + b.below)


@rules.solve_traces.register(BlockTriDiag, BlockTriDiag)
def _solve_trace(a: BlockTriDiag, b: BlockTriDiag) -> Scalar | None:
    if a.block_size != b.block_size:
        return None
    factor = general.factor_of(a, Need.DEFINITE)
    assert isinstance(factor, ChainFactor)
    return factor.valid * sweeps.inverse_trace(a.chain, factor.frozen, b.chain)
