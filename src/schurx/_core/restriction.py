"""Parts of an operator: submatrices by index, and masks that keep the shape."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .factor import Columns, Factor, Need, Scalar, Vector
from .operator import Operator, Wrapper
from .selection import Mask, Selection


def submatrix(operator: Operator, rows: Selection, columns: Selection) -> Operator:
    """Some rows and columns, keeping what structure they have."""
    if rows.index is None and columns.index is None:
        return operator
    structured = operator.submatrix(rows, columns)
    if structured is not None:
        return structured
    return Submatrix(operator, rows, None if rows is columns else columns)


def principal(operator: Operator, selection: Selection) -> Operator:
    return submatrix(operator, selection, selection)


def masked(operator: Operator, mask: Mask | None) -> Operator:
    """The operator with the identity in its masked-out rows and columns.

    Solves and log-determinants then match those of the kept block, at a fixed shape.
    """
    if mask is None:
        return operator
    structured = operator.masked(mask)
    return Masked(operator, mask, 1.0) if structured is None else structured


class Submatrix(Operator):
    """A view of `parent`. It is principal when `other_columns` is None."""

    parent: Operator
    rows: Selection
    other_columns: Selection | None

    @property
    def columns(self) -> Selection:
        return self.rows if self.other_columns is None else self.other_columns

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def dtype(self) -> np.dtype:
        return self.parent.dtype

    @property
    def symmetric(self) -> bool:
        return self.other_columns is None and self.parent.symmetric

    @property
    def semidefinite(self) -> bool:
        return self.other_columns is None and self.parent.semidefinite

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        return self.rows.take(self.parent.matmul(self.columns.spread(x)))

    def transpose(self) -> Operator:
        rows = None if self.other_columns is None else self.rows
        return Submatrix(self.parent.transpose(), self.columns, rows)

    def diagonal(self) -> Vector:
        if self.other_columns is not None:
            return super().diagonal()
        return self.rows.take(self.parent.diagonal())

    def magnitude(self) -> Vector:
        if self.other_columns is not None:
            return super().magnitude()
        return self.rows.take(self.parent.magnitude())

    def variance(self) -> Vector:
        if self.other_columns is not None:
            return super().variance()
        return self.rows.take(self.parent.variance())

    def block(self, rows: Selection, columns: Selection) -> Float[Array, "r c"]:
        return self.parent.block(rows.within(self.rows), columns.within(self.columns))

    def submatrix(self, rows: Selection, columns: Selection) -> Operator:
        if rows is columns and self.other_columns is None:
            return principal(self.parent, rows.within(self.rows))
        inner = rows.within(self.rows), columns.within(self.columns)
        return submatrix(self.parent, *inner)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        if self.other_columns is None and not self._is_small():
            return self.rows.take(self.parent.draw(key, count))
        return super().draw(key, count)

    def scaled(self, scalar: Scalar) -> Operator | None:
        parent = self.parent.scaled(scalar)
        return parent and Submatrix(parent, self.rows, self.other_columns)

    def _is_small(self) -> bool:
        """Whether its dense form is no larger than a few columns of the parent."""
        return len(self.rows) ** 2 <= 4 * self.rows.size

    def _padded(self) -> Operator | None:
        """The parent with the identity elsewhere, if that has a structure."""
        if self.other_columns is not None or not self.rows.unique or self._is_small():
            return None
        return self.parent.masked(self.rows.mask())

    def factor(self, need: Need) -> Factor:
        padded = self._padded()
        if padded is None:
            return super().factor(need)
        return PaddedFactor(padded.factor(need), self.rows)

    def plan(self) -> str:
        padded = self._padded()
        return super().plan() if padded is None else f"masks the rest; {padded.plan()}"


class PaddedFactor(Factor):
    """The factor of a principal submatrix, from that of the masked whole."""

    whole: Factor
    rows: Selection

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(self.rows),), self.whole.diagonal_like.dtype)

    def solve(self, rhs: Columns) -> Columns:
        return self.rows.take(self.whole.solve(self.rows.spread(rhs)))

    def logdet(self) -> Scalar:
        return self.whole.logdet()

    def inv_quad(self, rhs: Columns) -> Float[Array, " k"]:
        return self.whole.inv_quad(self.rows.spread(rhs))

    def inverse_diagonal(self) -> Vector:
        return self.rows.take(self.whole.inverse_diagonal())

    def draw(self, key: PRNGKeyArray, count: int) -> Columns | None:
        draws = self.whole.draw(key, count)
        return None if draws is None else self.rows.take(draws)

    def draw_inverse(self, key: PRNGKeyArray, count: int) -> Columns | None:
        draws = self.whole.draw_inverse(key, count)
        return None if draws is None else self.rows.take(draws)

    def verify_fit(self, rhs: Vector, solution: Vector, size: Vector) -> Scalar | float:
        return self.whole.verify_fit(*map(self.rows.spread, (rhs, solution, size)))


class Masked(Wrapper):
    """`parent` with `fill` times the identity in its masked-out rows and columns."""

    mask: Mask
    fill: float = eqx.field(static=True)

    @property
    def semidefinite(self) -> bool:
        return self.parent.semidefinite

    def matmul(self, x: Columns) -> Columns:
        keep = self.mask.keep[:, None]
        return keep * self.parent.matmul(keep * x) + ~keep * (self.fill * x)

    def transpose(self) -> Operator:
        return Masked(self.parent.transpose(), self.mask, self.fill)

    def _filled(self, diagonal: Vector) -> Vector:
        # A product, where a `where` would hide the NaN of a refusal.
        keep = self.mask.keep.astype(self.dtype)
        return keep * diagonal + (1 - keep) * self.fill

    def diagonal(self) -> Vector:
        return self._filled(self.parent.diagonal())

    def magnitude(self) -> Vector:
        return self._filled(self.parent.magnitude())

    def variance(self) -> Vector:
        return self._filled(self.parent.variance())

    def block(self, rows: Selection, columns: Selection) -> Float[Array, "r c"]:
        keep = rows.take(self.mask.keep)[:, None] & columns.take(self.mask.keep)
        filled = ~keep & (rows.indices()[:, None] == columns.indices())
        return jnp.where(filled, self.fill, keep * self.parent.block(rows, columns))

    def scaled(self, scalar: Scalar) -> Operator | None:
        parent = self.parent.scaled(scalar) if self.fill == 0 else None
        return parent and Masked(parent, self.mask, 0.0)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        keep = self.mask.keep[:, None]
        draws = keep * self.parent.draw(key, count)
        if self.fill == 0:
            return draws
        white = jax.random.normal(jax.random.fold_in(key, 1), draws.shape, self.dtype)
        return draws + ~keep * white
