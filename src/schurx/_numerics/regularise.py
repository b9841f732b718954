"""Singular matrices: the test for one, the ladder of jitter, and the test of fit."""

from collections.abc import Callable
from typing import TypeVar

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .cg import Matmul
from .dense import column_sums
from .roundoff import agreement, leeway, positive_or_one, probe

T = TypeVar("T")

# A misfit of this share of the signal is noise that the user should declare.
_PLAIN_NOISE = 0.03
# float64's usual share, which any offset is allowed.
_OFFSET = 1e-5


def exceeds(
    solve: Matmul, magnitude: Float[Array, " n"], level: Array | float
) -> Bool[Array, ""]:
    """Whether a matrix exceeds `level · diag(magnitude)`, by one inverse iteration."""
    unit, start = jnp.sqrt(magnitude)[:, None], probe(len(magnitude), magnitude.dtype)
    iterate = unit * solve(unit * start)
    return column_sums(iterate * (start - level * iterate))[0] >= 0


def least_jitter(
    attempt: Callable[[Array], tuple[T, Bool[Array, ""]]], first: Float[Array, ""]
) -> tuple[T, Float[Array, ""], Bool[Array, ""]]:
    """Try a factorisation with no jitter, then at relative levels from `first` upward.

    Healthy input pays for one attempt. Returns the last, its level, and whether it
    succeeded. The last level is the leeway of a variance.
    """
    limit = leeway(first.dtype)

    def again(state: tuple) -> tuple:
        _, level, found = state
        higher = jnp.minimum(jnp.maximum(8 * level, first), limit)
        # A finished member of a batch repeats its rung, so the loop selects nothing.
        level = jnp.where(found, level, jnp.where(level < 0, 0, higher))
        result, found = attempt(level)
        return result, level, found

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, first)[0])
    return lax.while_loop(
        lambda state: eqxi.unvmap_any(~state[2] & (state[1] < limit)),
        again,
        (blank, jnp.full_like(first, -1), jnp.array(False)),
    )


def is_consistent(
    misfit: Float[Array, " m"],
    residual: Float[Array, " m"],
    size: Float[Array, " m"],
    magnitude: Float[Array, " m"],
    level: Float[Array, ""],
) -> Bool[Array, ""]:
    """Whether the part of the data that a singular covariance cannot fit is round-off.

    `level` is the relative jitter, and `size` the size of the numbers that were
    subtracted to give the residual. Everything is measured in standard deviations.
    """
    unit = jnp.sqrt(positive_or_one(magnitude))
    # Data drawn from the distribution miss by about the root of the jitter. float64
    # can allow a hundred times that; float32 only three, or real noise would pass.
    typical = jnp.sqrt(level)
    share = jnp.clip(_PLAIN_NOISE / 10, 3 * typical, 100 * typical)
    allowed = jnp.minimum(share, _PLAIN_NOISE) * jnp.abs(residual)
    # An offset in the data must not excuse a misfit that is large beside the prior.
    allowed = jnp.minimum(allowed, _PLAIN_NOISE * unit + _OFFSET * jnp.abs(residual))
    allowed += agreement(size)
    worst = jnp.max(jnp.abs(misfit) / unit, initial=0)
    return worst <= jnp.max(allowed / unit, initial=0)
