"""A float64 matrix from the host that keeps its digits, though JAX is in float32."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .dense import Dense
from .general import densified
from .inputs import MatrixLike, Precise, as_operator, is_operator
from .operator import Operator


class Unrounded(Dense):
    """Raw regressors with flat coefficients differ only in the digits of `rest`."""

    rest: Float[Array, "m n"] = eqx.field(kw_only=True)

    def _live(self) -> Float[Array, "m n"]:
        return self.entries + self.rest

    def transpose(self) -> Operator:
        return jax.tree.map(jnp.transpose, self)


def as_map(
    value: MatrixLike, name: str, dtype: np.dtype, columns: int, precise: bool
) -> Operator:
    """A linear map, which is `Unrounded` if it must be `precise` and was cast."""
    if not precise or is_operator(value):
        return as_operator(value, name, dtype, (None, columns))
    entries, rest = Precise.of(value, name, dtype, (None, columns))
    return Dense(entries) if rest is None else Unrounded(entries, rest=rest)


def as_entries(operator: Operator) -> Dense:
    """The operator as arrays, each with a row for each of its own."""
    if isinstance(operator, Dense):
        return operator if isinstance(operator, Unrounded) else Dense(operator.matrix)
    return Dense(densified(operator))


def stacked(top: Operator, bottom: Operator) -> Dense:
    parts = as_entries(top), as_entries(bottom)
    entries = jnp.concatenate([part.entries for part in parts])
    if not any(isinstance(part, Unrounded) for part in parts):
        return Dense(entries)
    rests = [getattr(part, "rest", jnp.zeros_like(part.entries)) for part in parts]
    return Unrounded(entries, rest=jnp.concatenate(rests))
