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
from .module import Module
from .refusal import require

STALE = (
    "The arrays of this operator were changed after its factor was stored, as an "
    "optimiser or `tree_at` does. Make it again from its changed parts."
)
_RUN = 256


def _arrays(tree: Any, dtype: jnp.dtype) -> list[Array]:
    # XLA could compute an array twice, and round it differently each time.
    given = jax.tree.leaves(eqx.filter(frozen(tree), eqx.is_array_like))
    leaves = lax.optimization_barrier([jnp.asarray(leaf) for leaf in given])
    return [
        jnp.where(jnp.isinf(leaf), 0, leaf).astype(dtype)
        for leaf in leaves
        if leaf.size and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    ]


def _by_runs(array: Array, run: int = _RUN) -> Float[Array, "2 runs"]:
    """For each run of entries, a weighted sum and the size of its largest term."""
    length = min(array.size, run)
    runs = jnp.pad(jnp.ravel(array), (0, -array.size % length)).reshape(-1, length)
    wave = roundoff.probe(length, array.dtype)[:, 0]
    weighted = jnp.sum(runs * ((wave + jnp.sign(wave)) / (2 * length)), axis=1)
    return jnp.stack([weighted, jnp.max(jnp.abs(runs), axis=1) / length])


def _in_own_units(array: Array) -> list[Float[Array, "2 runs"]]:
    """Checksums in which a large entry hides no change to a small one."""
    if array.ndim < 2:
        return [_by_runs(array, 1)]
    if array.shape[-1] == array.shape[-2]:
        scale = jnp.sqrt(jnp.abs(jnp.diagonal(array, axis1=-2, axis2=-1)))
        unit = roundoff.positive_or_one(scale)[..., None]
        return [_by_runs(scale, 1), _by_runs(array / unit / unit.mT)]
    scale = jnp.max(jnp.abs(array), axis=-2, keepdims=True)
    return [_by_runs(scale, 1), _by_runs(array / roundoff.positive_or_one(scale))]


def _checksums(source: Any, factor: Factor, dtype: jnp.dtype) -> Float[Array, "2 runs"]:
    sums = [part for array in _arrays(source, dtype) for part in _in_own_units(array)]
    sums += map(_by_runs, _arrays(factor, dtype))
    return jnp.concatenate([jnp.zeros((2, 0), dtype), *sums], axis=1)


def _turned(factor: CholeskyFactor, matrix: Any) -> CholeskyFactor:
    """L is kept as its transpose, whose rows are the columns that LAPACK wants."""
    fixed = frozen(factor)
    return dataclasses.replace(fixed, matrix=matrix, frozen=fixed.frozen.T)


class Stored(Module):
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
            factor = _turned(factor, None)
        checksums = _checksums(source, factor, dtype)[0]
        effort.trust(checksums)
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
        factor, one = jax.tree.map(lambda x: x.astype(dtype), (self.factor, self.one))
        return dataclasses.replace(self, factor=factor, one=one)

    def restore(self, source: Any, matrix: Callable[[], Array]) -> Factor:
        """The factor, refusing unless `source` is what it was made from."""
        factor = self.factor
        if self.checksums is None:
            return factor
        for retry in self.retries:
            effort.reached(retry)
        same = self.one == 1
        if not effort.is_trusted(self.checksums):
            sums, sizes = _checksums(source, factor, self.one.dtype)
            bound = 256 * roundoff.epsilon(sums.dtype) * sizes
            same &= jnp.all(jnp.abs(sums - lax.stop_gradient(self.checksums)) <= bound)
        if isinstance(factor, CholeskyFactor):
            factor = _turned(factor, matrix())
        return spoiled(factor, require(same, STALE))
