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


def _arrays(tree: Any, dtype: jnp.dtype) -> list[Array]:
    # XLA could compute an array twice, and round it differently each time.
    given = jax.tree.leaves(eqx.filter(frozen(tree), eqx.is_array_like))
    leaves = lax.optimization_barrier([jnp.asarray(leaf) for leaf in given])
    return [
        leaf.astype(dtype)
        for leaf in leaves
        if leaf.size and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    ]


def _by_rows(array: Array, units: Array) -> tuple[Array, Array]:
    """A weighted sum of each row, and a bound on its rounding. It copies nothing."""
    length = array.shape[-1]
    wave = roundoff.probe(length, array.dtype)[:, 0]
    weights = (wave + jnp.sign(wave)) / (2 * length * roundoff.positive_or_one(units))
    sums = roundoff.precise_matmul(array, weights[..., None])
    largest = jnp.max(jnp.abs(array * weights[..., None, :]), axis=-1)
    return sums[..., 0], max(length, 256) * largest


def _in_own_units(array: Array) -> list[tuple[Array, Array]]:
    """Checksums in which a large entry hides no change to a small one."""
    if array.ndim < 2:
        finite = jnp.where(jnp.isinf(array), 0, array)
        return [(finite, 256 * jnp.abs(finite))]
    if array.shape[-1] == array.shape[-2]:
        scale = jnp.sqrt(jnp.abs(jnp.diagonal(array, axis1=-2, axis2=-1)))
    else:
        scale = jnp.max(jnp.abs(array), axis=-2)
    return [(scale, 256 * scale), _by_rows(array, scale)]


def _in_runs(array: Array) -> list[tuple[Array, Array]]:
    """A sparse factor is one long vector, which a sum for each entry would triple."""
    if len(array) < 2**16 or len(array) % 256:
        return _in_own_units(array)
    runs = array.reshape(-1, 256)
    return [(runs.sum(axis=1), 256 * jnp.abs(runs).sum(axis=1))]


def _checksums(source: Any, factor: Factor, dtype: jnp.dtype) -> list[Array]:
    """The sums, and by how many roundings each may be off."""
    pairs = [pair for x in _arrays(source, dtype) for pair in _in_own_units(x)]
    for x in _arrays(factor, dtype):
        pairs += _in_runs(x) if x.ndim == 1 else _in_own_units(x)
    return [jnp.hstack(list(map(jnp.ravel, row))) for row in zip(*pairs, strict=True)]


def _turned(factor: CholeskyFactor, matrix: Any) -> CholeskyFactor:
    """L is kept as its transpose, whose rows are the columns that LAPACK wants."""
    fixed = frozen(factor)
    return dataclasses.replace(fixed, matrix=matrix, frozen=fixed.frozen.T)


class Stored(Module):
    """Any array of a pytree may be changed, so a factor vouches only for checksums."""

    factor: Factor
    checksums: Float[Array, "2 sums"] | None
    """Of the factor and its source. None while neither has left the current call."""
    one: Scalar
    """Shows a change that scaled every array alike, checksums included."""
    portable: bool = eqx.field(static=True)
    """Whether it stays accurate when it is rounded to float32, or cast back."""
    retries: frozenset[Effort] = eqx.field(static=True)
    """The attempts that may have taken over, and left no factor here."""
    definite: bool = eqx.field(static=True, default=False)
    """Whether it is known to have no jitter."""

    @classmethod
    def of(cls, factor: Factor, source: Any, portable: bool) -> "Stored | None":
        """Keep a factor of the arrays in `source`, if it can leave this attempt."""
        dtype = factor.diagonal_like.dtype
        portable &= isinstance(factor, CholeskyFactor)
        if isinstance(factor, CholeskyFactor):
            # The operator holds the live matrix, and takes all of the gradient.
            factor = _turned(factor, None)
        checksums = jnp.stack(_checksums(source, factor, dtype))
        effort.trust(checksums)
        stored = cls(
            factor, checksums, jnp.ones((), dtype), portable, effort.requested()
        )
        return stored.astype(dtype) if effort.is_careful() else stored

    @classmethod
    def for_this_call(cls, factor: Factor, definite: bool = False) -> "Stored":
        return cls(factor, None, jnp.ones(()), False, frozenset(), definite)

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
            sums, sizes = lax.stop_gradient(self.checksums)
            gaps = jnp.abs(_checksums(source, factor, self.one.dtype)[0] - sums)
            same &= jnp.all(gaps <= roundoff.epsilon(gaps.dtype) * sizes)
        if isinstance(factor, CholeskyFactor):
            factor = _turned(factor, matrix())
        return spoiled(factor, require(same, STALE))
