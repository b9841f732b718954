"""What every complete grid shares: how it is masked, restricted and given noise."""

import abc

import jax.numpy as jnp
from jax import lax

from ..._core import general, rules
from ..._core.algebra import Sum, add, scale
from ..._core.dense import Dense
from ..._core.diagonal import Diagonal
from ..._core.factor import Factor, Need, Scalar, frozen, without_jitter
from ..._core.operator import Operator
from ..._core.restriction import Masked, SpreadFactor, Submatrix, principal
from ..._core.rows import Rows
from ..._numerics import sizes
from . import cells
from .factors import GridFactor, IteratedFactor, SchurFactor

ITERATED = (
    "preconditioned conjugate gradients to a verified residual; the log-determinant "
    "and variances are a dense fallback"
)


class Grid(Operator):
    """A structure with a fast factor, which a missing cell would break."""

    @abc.abstractmethod
    def whole_factor(self, need: Need) -> GridFactor:
        """The factor, on its own or as the start of one for a grid with gaps."""

    @property
    def has_noise(self) -> bool:
        """Whether the structure shows a term that keeps it from being singular."""
        return False

    def factor(self, need: Need) -> Factor:
        if general.may_be_indefinite(self, need):
            return super().factor(need)
        return self.whole_factor(need)

    def masked(self, mask: Rows) -> Operator | None:
        n = self.shape[0]
        if sizes.is_small_grid(n) and not self.has_noise:
            return None
        if mask.most_kept is not None and sizes.is_few(mask.most_kept, n):
            method = f"Cholesky on g ≤ {mask.most_kept} cells, O(g³)"
            return Masked(self, mask, 1.0, _factor_of_a_few, method)
        # Room for the gaps of a traced mask would take as much as the dense matrix.
        if mask.most_gaps is None and sizes.has_few_gaps(n):
            return None
        return self.with_gaps(mask)

    def with_gaps(self, mask: Rows) -> Operator:
        return Masked(self, mask, 1.0, factor_with_gaps, gaps_plan(self, mask))

    def submatrix(self, rows: Rows, columns: Rows) -> Operator | None:
        if rows is columns and sizes.is_few(len(rows), rows.size):
            return _FewCells(self, rows, None)
        return None


def takes_even_noise(operator: Operator) -> bool:
    """Whether it is a grid, and still one with a multiple of the identity added."""
    identity = Diagonal(jnp.ones((), operator.dtype), operator.shape[0])
    return isinstance(operator, Grid) and isinstance(add(operator, identity), Grid)


class _FewCells(Submatrix):
    def scaled(self, scalar: Scalar) -> Operator:
        return principal(scale(self.parent, scalar), self.rows)

    def _padded(self) -> None:
        return None


def _factor_of_a_few(part: Masked, need: Need) -> Factor:
    kept = cells.gaps_in(part.mask.others())
    listed = kept.listed()
    block = cells.padded(kept, part.parent.block(listed, listed))
    return SpreadFactor(general.dense_root(Dense(block, True), need), kept)


def factor_with_gaps(part: Masked, need: Need) -> Factor:
    """The whole grid may be singular, even where the cells that are kept are not."""
    assert isinstance(part.parent, Grid)
    whole = part.parent.whole_factor(Need.CORRECTABLE)
    factor: Factor
    if sizes.has_few_gaps(part.mask.most_gaps):
        factor = SchurFactor.of(part, part.mask, whole, need)
    else:
        factor = IteratedFactor.of(part, whole, need, None, None)
    return factor if need.allows_jitter else without_jitter(factor)


def gaps_plan(grid: Operator, mask: Rows) -> str:
    if not sizes.has_few_gaps(mask.most_gaps):
        return f"conjugate gradients on the gaps, over: {grid.plan()}"
    room = sizes.MOST_GAPS if mask.most_gaps is None else mask.most_gaps
    return f"Schur complement on g ≤ {room} gaps, g solves + O(g³), over: {grid.plan()}"


class Uneven(Sum):
    """A grid plus a diagonal that varies by cell."""

    def masked(self, mask: Rows) -> Operator:
        return Masked(self, mask, 1.0, _uneven_factor, ITERATED)

    def submatrix(self, rows: Rows, columns: Rows) -> Operator | None:
        few = sizes.is_few(len(rows), rows.size)
        return super().submatrix(rows, columns) if few else None

    def factor(self, need: Need) -> Factor:
        return _uneven_factor(Masked(self, Rows(self.shape[0])), need)

    def plan(self) -> str:
        return ITERATED


def _uneven_factor(part: Masked, need: Need) -> Factor:
    if general.turns_dense(part):
        return general.dense_factor(part, need)
    (grid, noise), keep = part.parent.children(), part.keep
    values, own = lax.stop_gradient((noise.diagonal(), grid.diagonal()))
    least = jnp.min(jnp.where(keep, values, jnp.max(values)))
    # Where some cell adds nothing, the average stands in, with a pin as a spring.
    average = jnp.mean(jnp.where(keep, jnp.minimum(jnp.abs(values), own), own))
    floor = jnp.where(least > 0, least, average)
    even = frozen(add(grid, Diagonal(floor, len(keep))))
    assert isinstance(even, Grid)
    whole = even.whole_factor(Need.CORRECTABLE)
    return IteratedFactor.of(part, whole, need, values - floor, floor)


@rules.sums.register(Grid, Diagonal, priority=-15)
def _add_uneven_noise(grid: Grid, noise: Diagonal) -> Operator | None:
    if noise.uniform or sizes.is_small_grid(noise.size):
        return None
    return Uneven(grid, noise) if takes_even_noise(grid) else None


class MostlyRead(Sum):
    """`Q + w · diag(seen)`, factorised as `M − w E Eᵀ` for the grid `M = Q + wI`."""

    seen: Rows

    @classmethod
    def of(cls, precision: Operator, weight: Scalar, seen: Rows) -> "MostlyRead":
        return cls(
            precision, Masked(Diagonal(weight, seen.size, True), seen, 0.0), seen
        )

    @property
    def _weight(self) -> Diagonal:
        return self.right.parent  # type: ignore[attr-defined]

    def scaled(self, scalar: Scalar) -> Operator:
        return self.of(
            scale(self.left, scalar), scalar * self._weight.values, self.seen
        )

    def factor(self, need: Need) -> Factor:
        if general.turns_dense(self):
            return super().factor(need)
        even = add(self.left, self._weight)
        assert isinstance(even, Grid)
        whole = even.whole_factor(Need.DEFINITE)
        return SchurFactor.of(self, self.seen, whole, need, self._weight.values)

    def plan(self) -> str:
        return gaps_plan(self.left, self.seen)


@rules.sums.register(MostlyRead, Diagonal)
def _add_more_readings(total: MostlyRead, weights: Diagonal) -> Operator:
    return add(total.left, Diagonal(total.right.diagonal() + weights.values))
