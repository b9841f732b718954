"""Diagonal matrices, and multiples of the identity."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._numerics.roundoff import epsilon, safe_sqrt, units_of
from .._numerics.white import white_noise
from . import rules
from .algebra import scale
from .arrays import float_array
from .factor import Columns, Need, RegularisedFactor, Scalar, Vector
from .general import verdict
from .operator import Operator
from .picker import Picker
from .refusal import NOT_SEMIDEFINITE, SINGULAR, Guard, require
from .rows import Rows


class Diagonal(Operator):
    """`diag(values)`: what independent noise and lineax's diagonals reach a rule as.

    Args:
        values: An array of n entries, or a scalar for a multiple of the identity,
            which makes `uniform` true.
        size: n, if `values` is a scalar.
        declared: Tags it positive semidefinite.

    Examples:
        >>> import jax.numpy as jnp, schurx as sx
        >>> sx.Diagonal(jnp.array(2.0), 3).diagonal().tolist()
        [2.0, 2.0, 2.0]
    """

    values: Float[Array, "#n"]
    size: int = eqx.field(static=True)
    uniform: bool = eqx.field(static=True)
    declared: bool = eqx.field(static=True)
    _plain = True

    def __init__(self, values: Array, size: int | None = None, declared: bool = False):
        if not (isinstance(values, jax.Array) and values.dtype.kind == "f"):
            values = float_array(values, "values", jnp.result_type(float))
        self.values = values
        if values.ndim > 1 or (size is None and values.ndim == 0):
            raise ValueError(
                f"`values` has shape {values.shape}, but it needs to be 1-D, or a "
                "scalar with a `size`."
            )
        self.uniform, self.declared = values.ndim == 0, declared
        self.size = size if self.uniform else len(values)  # type: ignore[assignment]

    @property
    def shape(self) -> tuple[int, int]:
        return self.size, self.size

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def symmetric(self) -> bool:
        return True

    @property
    def semidefinite(self) -> bool:
        return self.declared

    def promised(self) -> Operator:
        return self.replace(declared=True)

    def diagonal(self) -> Vector:
        return jnp.broadcast_to(self.values, (self.size,))

    _noise = diagonal

    def matmul(self, x: Columns) -> Columns:
        return self.diagonal()[:, None] * x

    def transpose(self) -> Operator:
        return self

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        hits = rows.indices()[:, None] == columns.indices()
        return jnp.where(hits, rows.take(self.diagonal())[:, None], 0)

    def _pairs(self, rows: Array, columns: Array) -> Vector:
        return (rows == columns) * self.diagonal()[rows]

    def submatrix(self, rows: Rows, columns: Rows) -> Operator | None:
        if rows is not columns or not rows.unique:
            return None
        values = self.values if self.uniform else rows.take(self.values)
        return Diagonal(values, len(rows), self.declared)

    def masked(self, mask: Rows) -> Operator:
        return Diagonal(jnp.where(mask.flags(), self.values, 1), None, self.declared)

    def scaled(self, scalar: Scalar) -> Operator:
        return Diagonal(scalar * self.values, self.size)

    def verify(self, need: Need, rows: Rows) -> Guard:
        values = rows.take(self.diagonal())
        return verdict(
            need, jnp.all(jnp.isfinite(values)), lambda: jnp.all(values >= 0)
        )

    def factor(self, need: Need) -> "DiagonalFactor":
        values = self.diagonal()
        size = jnp.abs(values) if need is Need.INVERTIBLE else values
        if not need.allows_jitter:
            valid = require((size > 0) & (size < jnp.inf), SINGULAR)
            return DiagonalFactor(jnp.zeros_like(values), valid, values)
        valid = require((size >= 0) & (size < jnp.inf), NOT_SEMIDEFINITE)
        unit = units_of(lax.stop_gradient(values))
        jitter = jnp.where(values == 0, 8 * epsilon(self.dtype) * unit, 0)
        return DiagonalFactor(jitter, valid, values + jitter)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        return self.root().matmul(white_noise(key, (self.size, count), self.dtype))

    def root(self) -> Operator:
        valid = self.factor(Need.SEMIDEFINITE).valid
        return Diagonal(valid * safe_sqrt(self.values), self.size)

    def plan(self) -> str:
        return "entry by entry, O(n)"


class DiagonalFactor(RegularisedFactor):
    values: Vector
    """With the jitter added. An infinite one gets no weight."""

    def inverse_diagonal(self) -> Vector:
        return self.valid / self.values

    def solve(self, rhs: Columns) -> Columns:
        return self.inverse_diagonal()[:, None] * rhs

    def logdet(self) -> Scalar:
        return self.valid * jnp.sum(jnp.log(jnp.abs(self.values)))


@rules.sums.register(Diagonal, Diagonal, priority=20)
def _add(a: Diagonal, b: Diagonal) -> Operator:
    return Diagonal(a.values + b.values, a.size, a.declared and b.declared)


@rules.products.register(Diagonal, Operator, priority=20)
def _multiply_left(a: Diagonal, b: Operator) -> Operator | None:
    if isinstance(b, Diagonal):
        return Diagonal(a.values * b.values, a.size)
    return scale(b, a.values) if a.uniform else None


@rules.products.register(Operator, Diagonal, priority=20)
def _multiply_right(a: Operator, b: Diagonal) -> Operator | None:
    return scale(a, b.values) if b.uniform else None


@rules.congruences.register(Diagonal, Operator, priority=20)
def _rescale(transform: Diagonal, cov: Operator) -> Operator | None:
    if isinstance(cov, Diagonal):
        return Diagonal(transform.values**2 * cov.values, cov.size, cov.declared)
    return scale(cov, transform.values**2) if transform.uniform else None


@rules.congruences.register(Picker, Diagonal, priority=20)
def _spread(picker: Picker, cov: Diagonal) -> Operator | None:
    if not picker.transposed or picker.rows.index is None:
        return None
    return Diagonal(picker.rows.spread(cov.diagonal()), None, cov.declared)
