"""The directions in which a covariance is flat, and how far rounding has moved them.

Whether data determine a direction is a question of rank, which needs that bound: a
contrast that cancels a flat mean leaves round-off, and must not count as reading it.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .._numerics import roundoff
from .._numerics.dense import matmul
from .algebra import Picker
from .dense import Dense
from .factor import Columns, frozen
from .module import Module
from .operator import Operator
from .rows import Rows


class Directions(Module):
    """k columns. They may depend on each other, and a column of zeros is none."""

    columns: Columns
    rest: Columns | None = None
    """What a cast to float32 rounded off. Raw coordinates and powers need it."""
    error: Columns | None = None
    """For computed columns, a bound on the error in each entry."""

    @classmethod
    def computed(cls, columns: Columns, error: Columns) -> "Directions":
        """With exact zeros where an entry is only round-off."""
        error = lax.stop_gradient(error)
        noise = jnp.where(jnp.abs(columns) <= 4 * error, columns, 0)
        return cls(columns - lax.stop_gradient(noise), None, error)

    @classmethod
    def joined(cls, parts: Sequence["Directions"]) -> "Directions":
        """Side by side."""

        def side_by_side(arrays: list) -> Columns | None:
            if all(array is None for array in arrays):
                return None
            pairs = zip(parts, arrays, strict=True)
            return jnp.hstack([0 * p.columns if x is None else x for p, x in pairs])

        rest = side_by_side([part.rest for part in parts])
        # Beside columns that kept their digits, the others must show their rounding.
        errors = [part.error if rest is None else part.rounding() for part in parts]
        return cls(jnp.hstack([p.columns for p in parts]), rest, side_by_side(errors))

    def map(self, function: Callable[[Columns], Columns]) -> "Directions":
        return jax.tree.map(function, self)

    @property
    def values(self) -> Columns:
        return self.columns if self.rest is None else self.columns + self.rest

    def rounding(self) -> Columns:
        """A bound on how far each entry is from what the caller meant."""
        size, dtype = jnp.abs(lax.stop_gradient(self.columns)), self.columns.dtype
        one = roundoff.epsilon if self.rest is None else roundoff.arithmetic_epsilon
        error = 0 if self.error is None else lax.stop_gradient(jnp.abs(self.error))
        return one(dtype) * size + error

    def reached(self) -> Bool[Array, " n"]:
        """The variables whose variance is infinite."""
        return jnp.any(self.columns != 0, axis=1)

    def take(self, rows: Rows) -> "Directions":
        return self.map(rows.take)

    def through(self, transform: Operator) -> "Directions":
        """Their images under a linear map."""
        if isinstance(transform, Picker) and not transform.transposed:
            return self.take(transform.rows)
        values, fixed = self.values, frozen(transform)
        own = roundoff.epsilon(values.dtype) * jnp.abs(lax.stop_gradient(values))
        return self.computed(
            transform.matmul(values), _size_of_terms(fixed, self.rounding() + own) / 2
        )


def _size_of_terms(transform: Operator, sizes: Columns) -> Columns:
    """`|transform| sizes`, or an estimate from products with mixed signs."""
    if isinstance(transform, Dense):
        return matmul(jnp.abs(transform.matrix), sizes)
    (n, k), probes = sizes.shape, 4
    waves = (
        roundoff.probe(n * probes, sizes.dtype).reshape(n, probes, 1).at[:, 0].set(0.5)
    )
    mixed = ((waves + jnp.sign(waves)) * sizes[:, None]).reshape(n, probes * k)
    images = transform.matmul(mixed).reshape(transform.shape[0], probes, k)
    return jnp.max(jnp.abs(images), axis=1)
