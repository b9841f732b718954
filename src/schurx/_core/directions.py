"""The directions in which a covariance is flat, and how far rounding has moved them.

Whether data determine a direction is a question of rank, which needs that bound: a
contrast that cancels a flat mean leaves round-off, and must not count as reading it.
"""

import dataclasses
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .._numerics import effort, roundoff
from .._numerics.dense import matmul
from .dense import Dense
from .factor import Columns, frozen
from .module import Module
from .operator import Operator
from .picker import Picker
from .refusal import unless_doubtful
from .rows import Rows


class Directions(Module):
    """k columns. They may depend on each other, and a column of zeros is none."""

    columns: Columns
    rest: Columns | None = None
    """What a cast to float32 rounded off. Raw coordinates and powers need it."""
    error: Columns | None = None
    """For computed columns, a bound on the error in each entry."""

    narrow: bool = eqx.field(static=True, default=False)
    """Whether the columns have been rounded to float32, with no `rest` kept."""

    @classmethod
    def computed(
        cls, columns: Columns, error: Columns, doubt: Columns | float = 0
    ) -> "Directions":
        """With exact zeros where an entry is only round-off, or within `doubt`."""
        error = lax.stop_gradient(error)
        noise = jnp.where(jnp.abs(columns) <= 4 * error + doubt, columns, 0)
        return cls(columns - lax.stop_gradient(noise), None, error)

    @classmethod
    def joined(cls, parts: Sequence["Directions"]) -> "Directions":
        """Side by side."""

        def side_by_side(arrays: list) -> Columns | None:
            if all(array is None for array in arrays):
                return None
            pairs = zip(parts, arrays, strict=True)
            return jnp.hstack([0 * p.columns if x is None else x for p, x in pairs])

        narrow = all(part.narrow for part in parts)
        errors = [p.error if p.narrow == narrow else p._given_error() for p in parts]
        rest = side_by_side([part.rest for part in parts])
        columns = jnp.hstack([part.columns for part in parts])
        return cls(columns, rest, side_by_side(errors), narrow)

    def rounded(self) -> "Directions":
        """As they will be once the call has cast them to the type of its input."""
        narrow = effort.input_dtype(self.columns.dtype) == jnp.float32
        return dataclasses.replace(self, narrow=narrow)

    def unrounded(self) -> "Directions":
        """Fit to leave a call in float32, with the digits of its careful attempt."""
        values = self.values
        if effort.input_dtype(values.dtype) != jnp.float32:
            return self
        valid = unless_doubtful(jnp.array(not effort.is_provisional(values.dtype)))
        columns = valid * values
        # Rounds to float32 where XLA could drop a pair of casts.
        rest = lax.stop_gradient(values - lax.reduce_precision(values, 8, 23))
        return Directions(columns - rest, rest, self.error)

    def map(self, function: Callable[[Columns], Columns]) -> "Directions":
        return jax.tree.map(function, self)

    @property
    def values(self) -> Columns:
        return self.columns if self.rest is None else self.columns + self.rest

    def _given_error(self) -> Columns:
        """A rounding errs by about a quarter of ε, over many entries."""
        share = self.narrow * roundoff.arithmetic_epsilon(jnp.float32) / 4
        error = 0 if self.error is None else jnp.abs(self.error)
        return lax.stop_gradient(share * jnp.abs(self.columns) + error)

    def rounding(self) -> Columns:
        """How far each entry may be from what the caller meant."""
        size = jnp.abs(lax.stop_gradient(self.columns))
        return roundoff.arithmetic_epsilon(size.dtype) * size + self._given_error()

    def reached(self) -> Bool[Array, " n"]:
        """The variables whose variance is infinite."""
        return jnp.any(self.columns != 0, axis=1)

    def take(self, rows: Rows) -> "Directions":
        return self.map(rows.take)

    def through(self, transform: Operator) -> "Directions":
        """Their images under a linear map."""
        if isinstance(transform, Picker) and not transform.transposed:
            return self.take(transform.rows)
        values, k = self.values, self.columns.shape[1]
        sizes = jnp.hstack([self.rounding(), jnp.abs(lax.stop_gradient(values))])
        terms = _size_of_terms(frozen(transform), sizes)
        # Weights that are meant to sum to zero were rounded too.
        doubt = 2 * roundoff.epsilon(values.dtype) * terms[:, k:]
        return self.computed(transform.matmul(values), terms[:, :k], doubt)


def _size_of_terms(transform: Operator, sizes: Columns) -> Columns:
    """`|transform| sizes`, or an estimate from products with mixed signs."""
    if isinstance(transform, Dense):
        return matmul(jnp.abs(transform.matrix), sizes)
    absolute = transform._entrywise(jnp.abs)
    if absolute is not None:
        return absolute.matmul(sizes)
    (n, k), probes = sizes.shape, 4
    waves = (
        roundoff.probe(n * probes, sizes.dtype).reshape(n, probes, 1).at[:, 0].set(0.5)
    )
    mixed = ((waves + jnp.sign(waves)) * sizes[:, None]).reshape(n, probes * k)
    images = transform.matmul(mixed).reshape(transform.shape[0], probes, k)
    return jnp.max(jnp.abs(images), axis=1)
