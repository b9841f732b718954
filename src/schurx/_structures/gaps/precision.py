"""A grid as a precision `Q`, read everywhere but in a few gaps."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ..._core import rules
from ..._core.algebra import Sum, add, scale
from ..._core.dense_factor import CholeskyFactor, symmetric_factor
from ..._core.evidence import LOG_2PI, Evidence, Update
from ..._core.factor import Columns, Factor, Need, Scalar, Vector
from ..._core.operator import Operator
from ..._core.refusal import require
from ..._core.restriction import Masked
from ..._core.selection import Mask
from ..._numerics import dense
from ..diagonal import Diagonal
from ..inverse import Inverse
from ..inverse.combine import NEEDS_NOISE, precision_log_evidence
from ..posterior import update_by_mask
from .cells import MOST_GAPS, Gaps
from .factors import GridFactor, verified_solve
from .operator import SMALL_GRID, Grid, is_few, takes_even_noise

_SAFETY = 256


class _OnlyGaps(Masked):
    """The precision left by exact readings: the identity except in a few gaps."""

    bound: int = eqx.field(static=True)

    def factor(self, need: Need) -> Factor:
        gaps = Gaps.of(Mask(~self.mask.keep, self.bound))
        block = gaps.padded(self.parent.block(gaps.cells, gaps.cells))
        factor = symmetric_factor(block, jnp.abs(dense.diagonal(block)), Need.DEFINITE)
        return _OnlyGapsFactor(gaps, factor, ~self.mask.keep)

    def plan(self) -> str:
        return f"Cholesky on g ≤ {self.bound} gaps, O(g³)"


class _OnlyGapsFactor(Factor):
    gaps: Gaps
    block: CholeskyFactor
    pinned: Bool[Array, " n"]

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.pinned.shape, self.block.diagonal_like.dtype)

    def solve(self, rhs: Columns) -> Columns:
        solved = self.block.solve(self.gaps.take(rhs))
        return self.gaps.spread(solved) + self.pinned[:, None] * rhs

    def logdet(self) -> Scalar:
        return self.block.logdet()

    def inverse_diagonal(self) -> Vector:
        return self.gaps.spread(self.block.inverse_diagonal()) + self.pinned


class _MostlyRead(Sum):
    """`Q + w · diag(seen)`, factorised as `M − w E Eᵀ` for the grid `M = Q + wI`."""

    weight: Scalar
    seen: Mask

    @classmethod
    def of(cls, precision: Operator, weight: Scalar, seen: Mask) -> "_MostlyRead":
        return cls(precision, Diagonal(weight * seen.keep), weight, seen)

    def scaled(self, scalar: Scalar) -> Operator:
        return self.of(scale(self.left, scalar), scalar * self.weight, self.seen)

    def factor(self, need: Need) -> Factor:
        even, gaps = (
            add(self.left, Diagonal(self.weight, self.shape[0])),
            Gaps.of(self.seen),
        )
        assert isinstance(even, Grid)
        whole = even.whole_factor(Need.DEFINITE)
        block = -self.weight * gaps.block(whole.inverse_column(gaps.cells.indices()))
        one = jnp.ones(len(block), self.dtype)
        block = gaps.padded(dense.add_diagonal(block, one))
        # The subtraction loses the digits by which the readings outweigh the prior.
        schur = CholeskyFactor.of(block, _SAFETY * one, Need.DEFINITE)
        return _MostlyReadFactor(self, whole, gaps, schur)

    def plan(self) -> str:
        room = self.seen.most_gaps
        return f"Schur complement on g ≤ {room} gaps, over: {self.left.plan()}"


class _MostlyReadFactor(Factor):
    """With `S = I − w Eᵀ M⁻¹ E`, the inverse is `M⁻¹ + w M⁻¹ E S⁻¹ Eᵀ M⁻¹`."""

    matrix: _MostlyRead
    whole: GridFactor
    gaps: Gaps
    schur: CholeskyFactor

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.whole.diagonal_like

    def solve(self, rhs: Columns) -> Columns:
        def approximate(rhs: Columns) -> Columns:
            pull = self.whole.solve(rhs)
            force = self.gaps.spread(self.schur.solve(self.gaps.take(pull)))
            return pull + self.matrix.weight * self.whole.solve(force)

        return verified_solve(lambda x: self.matrix.matmul(x), approximate, rhs)

    def logdet(self) -> Scalar:
        return self.whole.logdet() + self.schur.logdet()

    def inverse_diagonal(self) -> Vector:
        mixture = self.whole.inverse_mixture(self.gaps.cells.indices())
        regained = self.matrix.weight * self.gaps.sandwich(mixture, self.schur)
        return self.whole.inverse_diagonal() + regained


@rules.updates.register(Inverse, priority=21)
def _update(prior: Inverse, evidence: Evidence) -> Update | None:
    grid, picked, noise = prior.precision, evidence.selection, evidence.noise
    if picked is None or prior.free is not None or is_few(picked):
        return None
    if not (noise is None or isinstance(noise, Diagonal) and noise.uniform):
        return None
    if picked.size <= SMALL_GRID or not takes_even_noise(grid):
        return None
    seen = evidence.mask
    if picked.index is not None:
        return update_by_mask(prior, evidence)
    if seen is None or seen.most_gaps is None or seen.most_gaps > MOST_GAPS:
        return None

    data = evidence.residual[:, None]
    precision: Operator
    if noise is None:
        free = ~seen.keep
        precision = _OnlyGaps(grid, Mask(free), 1.0, seen.most_gaps)
        start, force = data, -(free[:, None] * grid.matmul(data))
    else:
        variance = noise.diagonal()[0]
        weight = require(variance > 0, NEEDS_NOISE) / variance
        free, precision = None, _MostlyRead.of(grid, weight, seen)
        start, force = jnp.zeros_like(data), weight * data
    factor = precision.factor(Need.DEFINITE)
    shift = grid.verify_symmetric() * (start + factor.solve(force))[:, 0]

    def log_evidence() -> Scalar:
        terms = evidence.count * LOG_2PI
        if noise is not None:
            misfit = jnp.sum(evidence.after(shift).residual ** 2)
            terms += weight * misfit - evidence.count * jnp.log(weight)
        return precision_log_evidence(prior, factor, shift, terms)

    return Update(lambda: (shift, Inverse(precision, free, True)), log_evidence)
