"""A factor that is kept between calls, with the evidence that it is still current."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._numerics import effort, roundoff
from .._numerics.effort import Effort
from .dense_factor import CholeskyFactor
from .factor import Factor, Scalar, frozen, spoiled
from .refusal import require

STALE = (
    "The arrays of this operator were changed after its factor was stored, as an "
    "optimiser or `tree_at` does. Make it again from its changed parts."
)
_RUN = 256


def _checksums(tree: Any, dtype: jnp.dtype) -> Float[Array, "2 runs"]:
    """For each run of entries of each array, a weighted sum and the largest size."""
    sums = [jnp.zeros((2, 0), dtype)]
    for leaf in jax.tree.leaves(frozen(tree)):
        if eqx.is_array(leaf) and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            length = max(min(leaf.size, _RUN), 1)
            flat = jnp.pad(jnp.ravel(leaf).astype(dtype), (0, -leaf.size % length))
            runs = jnp.where(jnp.isinf(flat), 0, flat).reshape(-1, length)
            wave = roundoff.probe(length, dtype)[:, 0]
            weighted = jnp.sum(runs * ((wave + jnp.sign(wave)) / (2 * _RUN)), axis=1)
            sums.append(jnp.stack([weighted, jnp.max(jnp.abs(runs), axis=1) / _RUN]))
    return jnp.concatenate(sums, axis=1)


class Stored(eqx.Module):
    """Any array of a pytree may be changed, so a factor vouches only for checksums."""

    factor: Factor
    checksums: Float[Array, " runs"] | None
    """Of the factor and its source. None while neither has left the current call."""
    one: Scalar
    """Shows a change that scaled every array alike, checksums included."""
    portable: bool = eqx.field(static=True)
    """Whether it stays accurate when it is rounded to float32, or cast back."""
    retries: frozenset[Effort] = eqx.field(static=True)
    """The attempts that may have taken over, and left no factor here."""

    @classmethod
    def of(cls, factor: Factor, source: Any, portable: bool) -> "Stored | None":
        """Keep a factor of the arrays in `source`, if it can leave this attempt."""
        dtype = factor.diagonal_like.dtype
        portable &= isinstance(factor, CholeskyFactor)
        if isinstance(factor, CholeskyFactor):
            # The operator holds the live matrix, and takes all of the gradient.
            factor = dataclasses.replace(frozen(factor), matrix=None)  # type: ignore[arg-type]
        checksums = _checksums((source, factor), dtype)[0]
        stored = cls(
            factor, checksums, jnp.ones((), dtype), portable, effort.requested()
        )
        return stored.astype(dtype) if effort.is_careful() else stored

    @classmethod
    def for_this_call(cls, factor: Factor) -> "Stored":
        return cls(factor, None, jnp.ones(()), False, frozenset())

    def astype(self, dtype: jnp.dtype) -> "Stored | None":
        """Only a careful attempt keeps a factor of another precision."""
        if not (self.portable and effort.is_careful()):
            return None
        return jax.tree.map(lambda leaf: leaf.astype(dtype), self)

    def restore(self, source: Any, matrix: Callable[[], Array]) -> Factor:
        """The factor, refusing unless `source` is what it was made from."""
        factor = self.factor
        if self.checksums is None:
            return factor
        for retry in self.retries:
            effort.reached(retry)
        sums, sizes = _checksums((source, factor), self.one.dtype)
        bound = 256 * roundoff.epsilon(sums.dtype) * sizes
        same = jnp.all(jnp.abs(sums - lax.stop_gradient(self.checksums)) <= bound)
        if isinstance(factor, CholeskyFactor):
            factor = dataclasses.replace(frozen(factor), matrix=matrix())
        return spoiled(factor, require(same & (self.one == 1), STALE))
