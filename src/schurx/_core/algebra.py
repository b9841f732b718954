"""Sums and multiples: by a rule if one applies, and otherwise lazily."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._numerics import sizes, white
from .._numerics.batching import proven_or
from . import general, rules
from .factor import Columns, Factor, Need, Scalar, ScaledFactor, Vector
from .general import factor_of, holds, root_of, verdict
from .operator import Operator, Wrapper
from .refusal import SINGULAR, Guard, require
from .restriction import submatrix
from .rows import Rows


def add(a: Operator, b: Operator) -> Operator:
    return rules.sums(a, b) or Sum(a, b)


def scale(operator: Operator, scalar: Scalar | float) -> Operator:
    scalar = jnp.asarray(scalar, operator.dtype)
    return operator.scaled(scalar) or Scaled(operator, scalar)


def guarded(cov: Operator, valid: Guard) -> Operator:
    """The covariance, spoiled if `valid` is NaN."""
    if isinstance(valid, float):
        return cov
    return cov._guarded(valid) or scale(cov, valid).promised()


class Sum(Operator):
    """`left + right`, when no rule merges them."""

    left: Operator
    right: Operator
    _plain = True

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

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        return self.left.block(rows, columns) + self.right.block(rows, columns)

    def submatrix(self, rows: Rows, columns: Rows) -> Operator | None:
        return add(*(submatrix(part, rows, columns) for part in self.children()))

    def _pairs(self, rows: Array, columns: Array) -> Vector:
        return self.left._pairs(rows, columns) + self.right._pairs(rows, columns)

    def scaled(self, scalar: Scalar) -> Operator:
        return add(scale(self.left, scalar), scale(self.right, scalar))

    def verify(self, need: Need, rows: Rows) -> Guard:
        def by_terms(need: Need) -> Array:
            return holds(self.left, need, rows) & holds(self.right, need, rows)

        def as_a_whole() -> Array:
            if self._factors_densely() or general.are_few(rows):
                return general.block_is_semidefinite(self, rows)
            return general.seems_semidefinite(self, rows)

        def semidefinite() -> Array:
            if general.are_few(rows):
                return as_a_whole()
            return proven_or(by_terms(Need.SEMIDEFINITE), as_a_whole)

        symmetric = proven_or(
            by_terms(Need.SYMMETRIC), lambda: general.seems_symmetric(self)
        )
        return verdict(need, symmetric, semidefinite)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        # The terms of a valid sum may be indefinite, which only a joint root survives.
        if not self.semidefinite and (
            sizes.is_tiny(self.shape[0]) or general.turns_dense(self)
        ):
            return general.dense_root(self).draw(key, count)
        left_key, right_key = white.split(key)
        return self.left.draw(left_key, count) + self.right.draw(right_key, count)

    def _draws_densely(self) -> bool:
        return self.left._draws_densely() or self.right._draws_densely()

    def _subtracts(self) -> bool:
        return self.left._subtracts() or self.right._subtracts()

    def _keeps_digits(self) -> bool:
        return self.left._keeps_digits() or self.right._keeps_digits()

    def _magnitude_along(self, basis: Float[Array, "k n"]) -> Float[Array, " k"]:
        return self.left._magnitude_along(basis) + self.right._magnitude_along(basis)

    def _noise(self) -> Vector:
        return self.left._noise() + self.right._noise()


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
    declared: bool = eqx.field(static=True, default=False)

    @property
    def semidefinite(self) -> bool:
        return self.declared

    def promised(self) -> Operator:
        return self.replace(declared=True) if self.parent.semidefinite else self

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        return self.scalar * self.parent.matmul(x)

    def transpose(self) -> Operator:
        return self.replace(parent=self.parent.transpose())

    def diagonal(self) -> Vector:
        return self.scalar * self.parent.diagonal()

    def magnitude(self) -> Vector:
        return jnp.abs(self.scalar) * self.parent.magnitude()

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        return self.scalar * self.parent.block(rows, columns)

    def submatrix(self, rows: Rows, columns: Rows) -> Operator:
        return scale(submatrix(self.parent, rows, columns), self.scalar)

    def _pairs(self, rows: Array, columns: Array) -> Vector:
        return self.scalar * self.parent._pairs(rows, columns)

    def scaled(self, scalar: Scalar) -> Operator:
        return Scaled(self.parent, scalar * self.scalar)

    def verify(self, need: Need, rows: Rows) -> Guard:
        sign = verdict(need, True, lambda: self.scalar >= 0)
        return sign * self.parent.verify(need, rows)

    def factor(self, need: Need) -> Factor:
        if need.allows_jitter and general.turns_dense(self):  # The scalar may be zero.
            return super().factor(need)
        sound = self.scalar != 0 if need is Need.INVERTIBLE else self.scalar > 0
        scalar = self.scalar * require(sound, SINGULAR)
        return ScaledFactor(factor_of(self.parent, need), scalar)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        return general.root_of_gain(self.scalar) * self.parent.draw(key, count)

    def root(self) -> Operator | None:
        root = general.root_of_gain(self.scalar)
        return scale(root_of(self.parent), root)

    def plan(self) -> str:
        return self.parent.plan()

    def _draws_densely(self) -> bool:
        return self.parent._draws_densely()

    def _subtracts(self) -> bool:
        return self.parent._subtracts()

    def _keeps_digits(self) -> bool:
        return self.parent._keeps_digits()

    def _magnitude_along(self, basis: Float[Array, "k n"]) -> Float[Array, " k"]:
        return jnp.abs(self.scalar) * self.parent._magnitude_along(basis)

    def _noise(self) -> Vector:
        return self.scalar * self.parent._noise()
