"""What every complete grid shares: how it is masked, restricted and given noise."""

import abc

import jax.numpy as jnp
from jax import lax

from ..._core import rules
from ..._core.algebra import Sum, add, scale
from ..._core.factor import Factor, Need, Scalar
from ..._core.operator import Operator
from ..._core.restriction import Masked, Submatrix, masked, principal
from ..._core.selection import Mask, Selection
from ..diagonal import Diagonal
from .cells import MOST_GAPS
from .factors import GridFactor, IteratedFactor, SchurFactor

# Up to this size a dense factor is quick, and it asks nothing of the whole grid.
SMALL_GRID = 1024


class Grid(Operator):
    """A structure with a fast factor, which a missing cell would break."""

    @abc.abstractmethod
    def whole_factor(self, need: Need, for_gaps: bool = False) -> GridFactor:
        """The factor, on its own or as the start of one for a grid with gaps."""

    @property
    def has_noise(self) -> bool:
        """Whether the structure shows a term that keeps it from being singular."""
        return False

    def factor(self, need: Need) -> Factor:
        return self.whole_factor(need)

    def masked(self, mask: Mask) -> Operator | None:
        n = self.shape[0]
        gaps = n if mask.most_gaps is None else mask.most_gaps
        if n <= SMALL_GRID and not self.has_noise:
            return None
        if mask.most_gaps is None and gaps <= MOST_GAPS:
            return None
        return self.with_gaps(mask)

    def with_gaps(self, mask: Mask) -> Operator:
        return Gapped(self, mask, 1.0)

    def submatrix(self, rows: Selection, columns: Selection) -> Operator | None:
        if rows is columns and is_few(rows):
            return _FewCells(self, rows, None)
        return None


def is_few(cells: Selection) -> bool:
    """Whether a dense block on these cells beats one on all the others."""
    return len(cells) <= min(cells.size // 2, MOST_GAPS)


def has_few_gaps(mask: Mask) -> bool:
    """Whether the gaps can be eliminated. A traced mask is given the chance."""
    return mask.most_gaps is None or mask.most_gaps <= MOST_GAPS


def takes_even_noise(operator: Operator) -> bool:
    """Whether it is a grid, and still one with a multiple of the identity added."""
    identity = Diagonal(jnp.ones((), operator.dtype), operator.shape[0])
    return isinstance(operator, Grid) and isinstance(add(operator, identity), Grid)


class _FewCells(Submatrix):
    def scaled(self, scalar: Scalar) -> Operator:
        return principal(scale(self.parent, scalar), self.rows)

    def _padded(self) -> None:
        return None


class Gapped(Masked):
    """A grid with the identity in place of its missing cells."""

    def factor(self, need: Need) -> Factor:
        assert isinstance(self.parent, Grid)
        whole = self.parent.whole_factor(need, for_gaps=True)
        if has_few_gaps(self.mask):
            return SchurFactor.of(self, self.mask, whole)
        return IteratedFactor(self, self.mask.keep, whole, None, None)

    def masked(self, mask: Mask) -> Operator:
        bounds = self.mask.most_gaps, mask.most_gaps
        most = None if None in bounds else min(sum(filter(None, bounds)), self.shape[0])
        return masked(self.parent, Mask(self.mask.keep & mask.keep, most))

    def plan(self) -> str:
        if not has_few_gaps(self.mask):
            return f"conjugate gradients on the gaps, over: {self.parent.plan()}"
        room = MOST_GAPS if self.mask.most_gaps is None else self.mask.most_gaps
        return (
            f"Schur complement on g ≤ {room} gaps, g solves + O(g³), over: "
            f"{self.parent.plan()}"
        )


class Uneven(Sum):
    """A grid plus a diagonal that varies by cell."""

    def masked(self, mask: Mask) -> Operator:
        return _MaskedUneven(self, mask, 1.0)

    def submatrix(self, rows: Selection, columns: Selection) -> Operator | None:
        return super().submatrix(rows, columns) if is_few(rows) else None

    def factor(self, need: Need) -> Factor:
        return self.masked(Mask(jnp.ones(self.shape[0], bool), 0)).factor(need)

    def plan(self) -> str:
        return (
            "preconditioned conjugate gradients to a verified residual; the "
            "log-determinant and variances are a dense fallback"
        )


class _MaskedUneven(Masked):
    def factor(self, need: Need) -> Factor:
        assert isinstance(self.parent, Uneven)
        keep, grid = self.mask.keep, self.parent.left
        values, own = lax.stop_gradient((self.parent.right.diagonal(), grid.diagonal()))
        least = jnp.min(jnp.where(keep, values, jnp.max(values)))
        # Where some cell adds nothing, the average stands in, with a pin as a spring.
        average = jnp.mean(jnp.where(keep, jnp.abs(values), own))
        floor = jnp.where(least > 0, least, average)
        even = lax.stop_gradient(add(grid, Diagonal(floor, len(keep))))
        assert isinstance(even, Grid)
        whole = even.whole_factor(need, for_gaps=True)
        return IteratedFactor(self, keep, whole, values - floor, floor)

    def plan(self) -> str:
        return self.parent.plan()


@rules.sums.register(Grid, Diagonal, priority=-15)
def _add_uneven_noise(grid: Grid, noise: Diagonal) -> Operator | None:
    if noise.uniform or noise.size <= SMALL_GRID:
        return None
    return Uneven(grid, noise) if takes_even_noise(grid) else None
