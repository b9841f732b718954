"""What a preconditioner can learn of an operator without forming it."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ..._core.algebra import Congruence, Product, Scaled, Sum
from ..._core.factor import Vector
from ..._core.operator import Operator
from ..._core.restriction import Masked
from ..._core.selection import Selection
from ..._numerics.preconditioner import Sample, Whitener, build_whitener
from ..diagonal import Diagonal
from ..inverse import Inverse
from ..low_rank import LowRankUpdate
from ..posterior import Posterior

# Up to this size a product for each variable costs about what a preconditioner does.
_FEW_VARIABLES = 1024
_SAMPLED_ROWS = 32


def frozen(operator: Operator) -> Operator:
    """The operator with no derivative. Some of its leaves may be functions."""
    arrays, rest = eqx.partition(operator, eqx.is_array)
    return eqx.combine(lax.stop_gradient(arrays), rest)


def noise_in(operator: Operator) -> Vector:
    """The part of the diagonal that the structure shows to be independent noise."""
    if isinstance(operator, Diagonal):
        return operator.diagonal()
    if isinstance(operator, Sum):
        return noise_in(operator.left) + noise_in(operator.right)
    if isinstance(operator, LowRankUpdate):
        return noise_in(operator.base)
    if isinstance(operator, Scaled):
        return operator.scalar * noise_in(operator.parent)
    if isinstance(operator, Masked):
        return jnp.where(operator.mask.keep, noise_in(operator.parent), operator.fill)
    return jnp.zeros(operator.shape[0], operator.dtype)


def has_cheap_diagonal(operator: Operator) -> bool:
    """Whether the diagonal takes less than a product or a solve for each variable."""
    if max(operator.shape) <= _FEW_VARIABLES:
        return True
    by_products = type(operator).diagonal is Operator.diagonal
    if by_products or isinstance(operator, Product | Congruence | Inverse | Posterior):
        return False
    return all(map(has_cheap_diagonal, operator.children()))


def _signal(operator: Operator, noise: Vector) -> tuple[Vector, Sample | None]:
    """The diagonal less the noise, or else a sample of it and that sample's mean."""
    n = operator.shape[0]
    if has_cheap_diagonal(operator):
        return operator.diagonal() - noise, None
    index = np.random.default_rng(0).permutation(n)[:_SAMPLED_ROWS]
    rows = Selection(jnp.asarray(index), n)
    entries = jnp.diagonal(operator.block(rows, rows)) - rows.take(noise)
    return jnp.full(n, jnp.mean(entries)), (rows.indices(), entries)


def rough_diagonal(operator: Operator) -> Vector:
    """The diagonal if it is cheap, and otherwise the noise plus a typical entry."""
    noise = noise_in(operator)
    return noise + _signal(operator, noise)[0]


def whitener_of(operator: Operator, rank: int, jitter: Array | float = 0.0) -> Whitener:
    """A whitener for `operator + diag(jitter)`. It carries no derivative."""
    operator = frozen(operator)
    n, noise = operator.shape[0], jnp.maximum(noise_in(operator), 0)

    def columns(index: Array) -> Array:
        some = Selection(None, n), Selection(index, n)
        return operator.block(*some) - Diagonal(noise).block(*some)

    diagonal, sample = _signal(operator, noise)
    return build_whitener(columns, diagonal, noise + jitter, rank, sample)
