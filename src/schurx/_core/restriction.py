"""Parts of an operator: submatrices by index, and masks that keep the shape."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._numerics import sizes
from .._numerics.white import split, white_noise
from .factor import Columns, Factor, Need, Scalar, Vector
from .general import factor_of
from .operator import Operator, Wrapper
from .refusal import Guard
from .rows import Rows, in_whole


def submatrix(operator: Operator, rows: Rows, columns: Rows) -> Operator:
    """Some rows and columns by index, keeping what structure they have."""
    if rows.index is None and columns.index is None:
        return operator
    structured = operator.submatrix(rows, columns)
    return structured or Submatrix(operator, rows, None if rows is columns else columns)


def principal(operator: Operator, rows: Rows) -> Operator:
    return submatrix(operator, rows, rows)


def masked(operator: Operator, mask: Rows | None) -> Operator:
    """The operator with the identity in the rows and columns that are switched off.

    Solves and log-determinants then match those of the kept block, at a fixed shape.
    """
    if mask is None or mask.keep is None:
        return operator
    return operator.masked(mask) or Masked(operator, mask)


class Submatrix(Operator):
    """A view of `parent`. It is principal when `other_columns` is None."""

    parent: Operator
    rows: Rows
    other_columns: Rows | None

    @property
    def columns(self) -> Rows:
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
        parent = self.parent.transpose()
        return self.replace(parent=parent, rows=self.columns, other_columns=rows)

    def diagonal(self) -> Vector:
        if self.other_columns is not None:
            return super().diagonal()
        return self.rows.take(self.parent.diagonal())

    def magnitude(self) -> Vector:
        if self.other_columns is not None:
            return super().magnitude()
        return self.rows.take(self.parent.magnitude())

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        return self.parent.block(*self._in_parent(rows, columns))

    def submatrix(self, rows: Rows, columns: Rows) -> Operator:
        return submatrix(self.parent, *self._in_parent(rows, columns))

    def _pairs(self, rows: Array, columns: Array) -> Vector:
        return self.parent._pairs(self.rows.at(rows), self.columns.at(columns))

    def _in_parent(self, rows: Rows, columns: Rows) -> tuple[Rows, Rows]:
        inner = rows.within(self.rows)
        same = rows is columns and self.other_columns is None
        return inner, inner if same else columns.within(self.columns)

    def scaled(self, scalar: Scalar) -> Operator | None:
        parent = self.parent.scaled(scalar)
        return parent and self.replace(parent=parent)

    def verify(self, need: Need, rows: Rows) -> Guard:
        if self.other_columns is not None:
            return super().verify(need, rows)
        return self.parent.verify(need, in_whole(rows, self.rows))

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        if not self._draws_densely():
            return self.rows.take(self.parent.draw(key, count))
        return super().draw(key, count)

    def _draws_densely(self) -> bool:
        apart = self.other_columns is not None
        return apart or self._is_narrow() or self.parent._draws_densely()

    def _is_narrow(self) -> bool:
        return sizes.is_narrow(len(self.rows), self.rows.size)

    def _padded(self) -> Operator | None:
        """The parent with the identity elsewhere, if that has a structure."""
        if self.other_columns is not None or not self.rows.unique or self._is_narrow():
            return None
        return self.parent.masked(self.rows.mask())

    def factor(self, need: Need) -> Factor:
        padded = self._padded()
        if padded is None:
            return super().factor(need)
        return PaddedFactor(factor_of(padded, need), self.rows)

    def plan(self) -> str:
        padded = self._padded()
        return super().plan() if padded is None else f"masks the rest; {padded.plan()}"

    def _noise(self) -> Vector:
        plain = self.other_columns is None and self.rows.unique
        return self.rows.take(self.parent._noise()) if plain else super()._noise()


class PaddedFactor(Factor):
    """The factor of a principal submatrix, from that of the masked whole."""

    whole: Factor
    rows: Rows

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(self.rows),), self.whole.diagonal_like.dtype)

    def _taken(self, x: Array | None) -> Array | None:
        return None if x is None else self.rows.take(x)

    def solve(self, rhs: Columns) -> Columns:
        return self.rows.take(self.whole.solve(self.rows.spread(rhs)))

    def logdet(self) -> Scalar:
        return self.whole.logdet()

    def log_volume(self) -> Scalar:
        return self.whole.log_volume()

    def inv_quad(self, rhs: Columns) -> Float[Array, " k"]:
        return self.whole.inv_quad(self.rows.spread(rhs))

    def inverse_diagonal(self) -> Vector:
        return self.rows.take(self.whole.inverse_diagonal())

    def draw(self, key: PRNGKeyArray, count: int) -> Columns | None:
        return self._taken(self.whole.draw(key, count))

    def draw_inverse(self, key: PRNGKeyArray, count: int) -> Columns | None:
        return self._taken(self.whole.draw_inverse(key, count))

    def added_jitter(self) -> Vector | None:
        return self._taken(self.whole.added_jitter())


class SpreadFactor(Factor):
    """The factor of a masked matrix, from that of the block that is kept."""

    block: Factor
    rows: Rows

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.rows.size,), self.block.diagonal_like.dtype)

    def solve(self, rhs: Columns) -> Columns:
        solved = self.rows.spread(self.block.solve(self.rows.take(rhs)))
        return solved + self.rows.others().take(rhs)

    def logdet(self) -> Scalar:
        return self.block.logdet()

    def inverse_diagonal(self) -> Vector:
        return (
            self.rows.spread(self.block.inverse_diagonal()) + self.rows.others().flags()
        )

    def added_jitter(self) -> Vector | None:
        jitter = self.block.added_jitter()
        return None if jitter is None else self.rows.spread(jitter)


class Masked(Wrapper):
    """`parent` with `fill` times the identity in the rows and columns switched off.

    A structure whose masked form has a fast factor gives it as `solver`.
    """

    mask: Rows
    fill: float = eqx.field(static=True, default=1.0)
    solver: Callable[["Masked", Need], Factor] | None = eqx.field(
        static=True, default=None
    )
    method: str = eqx.field(static=True, default="")
    """The solver's line in `explain`."""

    @property
    def semidefinite(self) -> bool:
        return self.parent.semidefinite

    @property
    def keep(self) -> Array:
        return self.mask.flags()

    def matmul(self, x: Columns) -> Columns:
        keep = self.keep[:, None]
        return keep * self.parent.matmul(keep * x) + ~keep * (self.fill * x)

    def transpose(self) -> Operator:
        return self.replace(parent=self.parent.transpose())

    def _filled(self, diagonal: Vector) -> Vector:
        # A product, where a `where` would hide the NaN of a refusal.
        keep = self.keep.astype(self.dtype)
        return keep * diagonal + (1 - keep) * self.fill

    def diagonal(self) -> Vector:
        return self._filled(self.parent.diagonal())

    def magnitude(self) -> Vector:
        return self._filled(self.parent.magnitude())

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        keep = rows.take(self.keep)[:, None] & columns.take(self.keep)
        filled = ~keep & (rows.indices()[:, None] == columns.indices())
        return jnp.where(filled, self.fill, keep * self.parent.block(rows, columns))

    def masked(self, mask: Rows) -> Operator | None:
        return masked(self.parent, self.mask.keeping(mask)) if self.fill else None

    def verify(self, need: Need, rows: Rows) -> Guard:
        kept = Rows(len(rows), None, rows.listed().take(self.keep))
        return self.parent.verify(need, rows.keeping(kept))

    def factor(self, need: Need) -> Factor:
        return super().factor(need) if self.solver is None else self.solver(self, need)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        keep, (own_key, fill_key) = self.keep[:, None], split(key)
        draws = keep * self.parent.draw(own_key, count)
        white = white_noise(fill_key, draws.shape, self.dtype)
        return draws + ~keep * self.fill * white

    def plan(self) -> str:
        return self.method or super().plan()

    def _keeps_digits(self) -> bool:
        return self.parent._keeps_digits()

    def _magnitude_along(self, basis: Float[Array, "k n"]) -> Float[Array, " k"]:
        hidden = self.fill * jnp.sum((~self.keep * basis) ** 2, axis=1)
        return self.parent._magnitude_along(self.keep * basis) + hidden

    def _noise(self) -> Vector:
        return self._filled(self.parent._noise())
