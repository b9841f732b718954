"""Products and congruences: by a rule if one applies, and otherwise lazily."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._numerics import dense, effort, roundoff
from .._numerics.batching import map_chunks, proven_or
from . import general, rules
from .algebra import scale
from .factor import Columns, Need, Scalar, Vector
from .general import holds, root_of, times, verdict
from .operator import Operator
from .refusal import Guard, refuse_large_dense
from .restriction import submatrix
from .rows import Rows


def multiply(a: Operator, b: Operator) -> Operator:
    return rules.products(a, b) or Product(a, b)


def congruence(transform: Operator, cov: Operator) -> Operator:
    """`J cov Jᵀ`."""
    return rules.congruences(transform, cov) or Congruence(transform, cov)


class Product(Operator):
    """`left right`, when no rule merges them."""

    left: Operator
    right: Operator
    _plain = True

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
        inner = Rows(self.left.shape[1])

        def entries(rows: Array, some: Rows) -> Vector:
            columns = self.right.block(inner, Rows(self.shape[1], some.index))
            return jnp.sum(rows * columns.T, axis=1)

        return _for_each_row(self.left, entries, min(self.shape))

    def submatrix(self, rows: Rows, columns: Rows) -> Operator:
        inner = Rows(self.left.shape[1])
        left = submatrix(self.left, rows, inner)
        return multiply(left, submatrix(self.right, inner, columns))

    def scaled(self, scalar: Scalar) -> Operator:
        return multiply(scale(self.left, scalar), self.right)

    def _has_cheap_diagonal(self) -> bool:
        return False


class Congruence(Operator):
    """`transform cov transformᵀ`, with the parts kept."""

    transform: Operator
    cov: Operator
    _plain = True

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

    def promised(self) -> Operator:
        return self if self.semidefinite else self.replace(cov=self.cov.promised())

    def matmul(self, x: Columns) -> Columns:
        pulled = self.transform.transpose().matmul(x)
        return self.transform.matmul(self.cov.matmul(pulled))

    def transpose(self) -> Operator:
        return self.replace(cov=self.cov.transpose())

    def diagonal(self) -> Vector:
        return _for_each_row(
            self.transform,
            lambda rows, _: jnp.sum(rows * self.cov.matmul(rows.T).T, axis=1),
            self.shape[0],
        )

    def magnitude(self) -> Vector:
        weights, squares = self.cov.magnitude(), self.transform._entrywise(jnp.square)
        if squares is not None:
            return times(squares, weights)
        return _for_each_row(
            self.transform, lambda rows, _: jnp.sum(rows**2 * weights, 1), self.shape[0]
        )

    def cross(self) -> Float[Array, "n m"]:
        """`cov transformᵀ`, made once in a call, and so differentiated once."""
        parts = self.cov, self.transform
        return effort.once(
            parts, lambda: self.cov.matmul(general.densified(self.transform).T)
        )

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        inner = Rows(self.cov.shape[0])

        def chunk(index: Array) -> Array:
            some = columns if len(index) == len(columns) else Rows(columns.size, index)
            if some.index is None:
                return rows.take(self.transform.matmul(self.cross())).T
            pushed = self.cov.matmul(self.transform.block(some, inner).T)
            return rows.take(self.transform.matmul(pushed)).T

        block = map_chunks(chunk, columns.indices(), general.extent(self)).T
        return dense.symmetrize(block) if rows is columns and self.symmetric else block

    def submatrix(self, rows: Rows, columns: Rows) -> Operator | None:
        if rows is not columns:
            return None
        inner = Rows(self.cov.shape[0])
        return Congruence(submatrix(self.transform, rows, inner), self.cov)

    def scaled(self, scalar: Scalar) -> Operator:
        return self.replace(cov=scale(self.cov, scalar))

    def verify(self, need: Need, rows: Rows) -> Guard:
        def semidefinite() -> Array:
            # The smaller of the two is the cheaper test, and either will do.
            if self.cov.shape[0] < len(rows) or self._is_cheaper_whole():
                return proven_or(holds(self.cov, need), seems_so)
            return general.block_is_semidefinite(self, rows)

        def seems_so() -> Array:
            return general.seems_semidefinite(self, rows)

        symmetric = general.verified(self.cov, Need.SYMMETRIC)
        return symmetric * verdict(need, True, semidefinite)

    def _is_cheaper_whole(self) -> bool:
        """Whether `cov` is quicker to check than many of these rows are."""
        return False

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        return self.transform.matmul(self.cov.draw(key, count))

    def root(self) -> Operator | None:
        return multiply(self.transform, root_of(self.cov))

    def _has_cheap_diagonal(self) -> bool:
        return False

    def _subtracts(self) -> bool:
        return self.cov._subtracts()

    def _keeps_digits(self) -> bool:
        return True

    def _magnitude_along(self, basis: Float[Array, "k n"]) -> Float[Array, " k"]:
        rows = self.transform.transpose().matmul(basis.T).T
        terms = dense.matmul(jnp.abs(basis), jnp.abs(general.densified(self.transform)))
        return self.cov._magnitude_along(rows) * junk_penalty(rows, terms)


def junk_penalty(rows: Float[Array, "k n"], terms: Float[Array, "k n"]) -> Vector:
    """1, or 1 / ε for a row that has cancelled to round-off and so has no digits."""
    eps = roundoff.epsilon(rows.dtype)
    return jnp.where(jnp.all(jnp.abs(rows) <= 4 * eps * terms, axis=1), 1 / eps, 1)


def _for_each_row(
    operator: Operator, function: Callable[[Array, Rows], Vector], count: int
) -> Vector:
    """`function` of the first `count` rows, a chunk of them at a time."""
    height, width = operator.shape
    refuse_large_dense((count, width), operator.dtype, "The diagonal of this product")

    def chunk(index: Array) -> Array:
        some = Rows(height, None if len(index) == height else index)
        return function(operator.block(some, Rows(width)), some)

    return map_chunks(chunk, jnp.arange(count), max(operator.shape))
