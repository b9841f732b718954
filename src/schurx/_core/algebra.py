"""Sums, scalings, products and congruences: by a rule if one applies, else lazily."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from .._numerics.batching import map_chunks
from .._numerics.roundoff import safe_sqrt
from . import rules
from .factor import (
    NOT_DEFINITE,
    NOT_SEMIDEFINITE,
    Columns,
    Factor,
    Need,
    Scalar,
    Vector,
)
from .operator import Operator, Wrapper
from .refusal import refuse_large_dense, require
from .restriction import submatrix
from .selection import Selection


def add(a: Operator, b: Operator) -> Operator:
    return rules.sums(a, b) or Sum(a, b)


def multiply(a: Operator, b: Operator) -> Operator:
    return rules.products(a, b) or Product(a, b)


def scale(operator: Operator, scalar: Scalar | float) -> Operator:
    scalar = jnp.asarray(scalar, operator.dtype)
    return operator.scaled(scalar) or Scaled(operator, scalar)


def congruence(transform: Operator, cov: Operator) -> Operator:
    """`J cov Jᵀ`."""
    return rules.congruences(transform, cov) or Congruence(transform, cov)


def guarded(cov: Operator, valid: Scalar | float) -> Operator:
    """The covariance, spoiled if `valid` is NaN."""
    return cov if isinstance(valid, float) else scale(cov, valid).promised()


class Sum(Operator):
    """`left + right`, when no rule merges them."""

    left: Operator
    right: Operator

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape

    @property
    def dtype(self) -> np.dtype:
        return self.left.dtype

    @property
    def symmetric(self) -> bool:
        return self.left.symmetric and self.right.symmetric

    @property
    def semidefinite(self) -> bool:
        return self.left.semidefinite and self.right.semidefinite

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        return self.left.matmul(x) + self.right.matmul(x)

    def transpose(self) -> Operator:
        return add(self.left.transpose(), self.right.transpose())

    def diagonal(self) -> Vector:
        return self.left.diagonal() + self.right.diagonal()

    def magnitude(self) -> Vector:
        return self.left.magnitude() + self.right.magnitude()

    def block(self, rows: Selection, columns: Selection) -> Float[Array, "r c"]:
        return self.left.block(rows, columns) + self.right.block(rows, columns)

    def scaled(self, scalar: Scalar) -> Operator:
        return add(scale(self.left, scalar), scale(self.right, scalar))

    def submatrix(self, rows: Selection, columns: Selection) -> Operator | None:
        parts = (submatrix(part, rows, columns) for part in (self.left, self.right))
        return add(*parts)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        # The terms of a valid sum may be indefinite, which only a joint root survives.
        if self.shape[0] <= 128:
            return super().draw(key, count)
        left_key, right_key = jax.random.split(key)
        return self.left.draw(left_key, count) + self.right.draw(right_key, count)


@rules.sums.register(Sum, Operator, priority=-10)
def _merge_with_a_term(total: Sum, other: Operator) -> Operator | None:
    for term, rest in ((total.right, total.left), (total.left, total.right)):
        merged = rules.sums(term, other)
        if merged is not None and not isinstance(merged, Sum):
            return add(rest, merged)
    return None


class Scaled(Wrapper):
    """`scalar * parent`, for a structure that does not absorb scalars."""

    scalar: Scalar

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        return self.scalar * self.parent.matmul(x)

    def transpose(self) -> Operator:
        return Scaled(self.parent.transpose(), self.scalar)

    def diagonal(self) -> Vector:
        return self.scalar * self.parent.diagonal()

    def magnitude(self) -> Vector:
        return jnp.abs(self.scalar) * self.parent.magnitude()

    def block(self, rows: Selection, columns: Selection) -> Float[Array, "r c"]:
        return self.scalar * self.parent.block(rows, columns)

    def scaled(self, scalar: Scalar) -> Operator:
        return Scaled(self.parent, scalar * self.scalar)

    def submatrix(self, rows: Selection, columns: Selection) -> Operator:
        return scale(submatrix(self.parent, rows, columns), self.scalar)

    def factor(self, need: Need) -> Factor:
        sound = self.scalar != 0 if need is Need.INVERTIBLE else self.scalar > 0
        scalar = self.scalar * require(sound, NOT_DEFINITE)
        return ScaledFactor(self.parent.factor(need), scalar)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        root = require(self.scalar >= 0, NOT_SEMIDEFINITE) * safe_sqrt(self.scalar)
        return root * self.parent.draw(key, count)

    def plan(self) -> str:
        return self.parent.plan()


class ScaledFactor(Factor):
    parent: Factor
    scalar: Scalar

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.parent.diagonal_like

    def solve(self, rhs: Columns) -> Columns:
        return self.parent.solve(rhs) / self.scalar

    def logdet(self) -> Scalar:
        return self.parent.logdet() + self.diagonal_like.size * jnp.log(
            abs(self.scalar)
        )

    def inverse_diagonal(self) -> Vector:
        return self.parent.inverse_diagonal() / self.scalar

    def draw_inverse(self, key: PRNGKeyArray, count: int) -> Columns | None:
        draws = self.parent.draw_inverse(key, count)
        return None if draws is None else draws / jnp.sqrt(self.scalar)

    def verify_fit(self, rhs: Vector, solution: Vector, size: Vector) -> Scalar | float:
        return self.parent.verify_fit(rhs, self.scalar * solution, size)


class Product(Operator):
    """`left right`, when no rule merges them."""

    left: Operator
    right: Operator

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[0], self.right.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.left.dtype

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        return self.left.matmul(self.right.matmul(x))

    def transpose(self) -> Operator:
        return multiply(self.right.transpose(), self.left.transpose())

    def diagonal(self) -> Vector:
        inner = Selection(None, self.left.shape[1])
        return _row_products(
            self.left, lambda some: self.right.block(inner, some), min(self.shape)
        )

    def scaled(self, scalar: Scalar) -> Operator:
        return multiply(scale(self.left, scalar), self.right)

    def submatrix(self, rows: Selection, columns: Selection) -> Operator:
        inner = Selection(None, self.left.shape[1])
        left = submatrix(self.left, rows, inner)
        return multiply(left, submatrix(self.right, inner, columns))

    def logdet(self) -> Scalar:
        return self.factor(Need.INVERTIBLE).logdet()


class Congruence(Operator):
    """`transform cov transformᵀ`, when no rule merges them."""

    transform: Operator
    cov: Operator

    @property
    def shape(self) -> tuple[int, int]:
        return self.transform.shape[0], self.transform.shape[0]

    @property
    def dtype(self) -> np.dtype:
        return self.cov.dtype

    @property
    def symmetric(self) -> bool:
        return self.cov.symmetric

    @property
    def semidefinite(self) -> bool:
        return self.cov.semidefinite

    def matmul(self, x: Columns) -> Columns:
        pulled = self.transform.transpose().matmul(x)
        return self.transform.matmul(self.cov.matmul(pulled))

    def transpose(self) -> Operator:
        return Congruence(self.transform, self.cov.transpose())

    def diagonal(self) -> Vector:
        inner = Selection(None, self.cov.shape[0])
        return _row_products(
            self.transform,
            lambda some: self.cov.matmul(self.transform.block(some, inner).T),
            self.shape[0],
        )

    def magnitude(self) -> Vector:
        inner, weights = Selection(None, self.cov.shape[0]), self.cov.magnitude()
        return _row_products(
            self.transform,
            lambda some: (self.transform.block(some, inner) * weights).T,
            self.shape[0],
        )

    def scaled(self, scalar: Scalar) -> Operator:
        return Congruence(self.transform, scale(self.cov, scalar))

    def submatrix(self, rows: Selection, columns: Selection) -> Operator | None:
        if rows is not columns:
            return None
        inner = Selection(None, self.cov.shape[0])
        return congruence(submatrix(self.transform, rows, inner), self.cov)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        return self.transform.matmul(self.cov.draw(key, count))


def _row_products(
    left: Operator, columns: Callable[[Selection], Columns], count: int
) -> Vector:
    """The first `count` rows of `left`, each times the column of the same number."""
    height = left.shape[1]
    refuse_large_dense((count, height), left.dtype, "The diagonal of this product")

    def chunk(index: Array) -> Array:
        some = Selection(index, left.shape[0])
        return jnp.sum(left.block(some, Selection(None, height)) * columns(some).T, 1)

    return map_chunks(chunk, jnp.arange(count), max(left.shape))


class Picker(Operator):
    """The rows of the identity that a selection names, or their transpose."""

    selection: Selection
    element_type: np.dtype = eqx.field(static=True)
    transposed: bool = eqx.field(static=True, default=False)

    @property
    def shape(self) -> tuple[int, int]:
        picked, size = len(self.selection), self.selection.size
        return (size, picked) if self.transposed else (picked, size)

    @property
    def dtype(self) -> np.dtype:
        return self.element_type

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        return self.selection.spread(x) if self.transposed else self.selection.take(x)

    def transpose(self) -> Operator:
        return Picker(self.selection, self.dtype, not self.transposed)

    def block(self, rows: Selection, columns: Selection) -> Float[Array, "r c"]:
        if self.transposed:
            return self.transpose().block(columns, rows).T
        picked = rows.take(self.selection.indices())
        return (picked[:, None] == columns.indices()).astype(self.dtype)

    def astype(self, dtype: DTypeLike) -> Operator:
        return Picker(self.selection, jnp.dtype(dtype), self.transposed)


@rules.congruences.register(Picker, priority=20)
def _pick(picker: Picker, cov: Operator) -> Operator | None:
    if not picker.transposed or picker.selection.index is None:
        return submatrix(cov, picker.selection, picker.selection)
    return None
