"""Readings that join a posterior's, at the cost of the rows that they add."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._core.dense import Dense
from .._core.dense_factor import CholeskyFactor
from .._core.diagonal import Diagonal
from .._core.general import densified
from .._core.operator import Operator
from .._core.picker import Picker
from .._core.refusal import unless_doubtful
from .._core.rows import Rows
from .._core.unrounded import as_entries
from .._numerics import cholesky, dense, effort, roundoff
from .._numerics.batching import rarely
from .._numerics.effort import Effort
from .._numerics.lapack import Square
from .evidence import Earlier, Evidence


def _last(x: Array, rows: int, fill: float = 0) -> Array:
    """The last rows of `x`, after enough `fill`."""
    widths = [(rows - len(x), 0, 0)] + [(0, 0, 0)] * (x.ndim - 1)
    return lax.pad(x, jnp.asarray(fill, x.dtype), widths)


def _corner(x: Square, rows: int, after: int = 0) -> Square:
    """The last rows and columns of `x`, between enough identity and some zeros."""
    extra = rows - len(x)
    x = lax.pad(x, jnp.zeros((), x.dtype), [(extra, after, 0)] * 2)
    return dense.add_diagonal(x, jnp.arange(len(x)) < extra) if extra > 0 else x


def resized(evidence: Evidence, rows: int) -> Evidence:
    """With unseen rows added or dropped in front, to so many in all. 0 leaves it."""
    if not rows:
        return evidence
    design, noise = evidence.design, evidence.noise
    if isinstance(design, Picker):
        index = _last(design.rows.indices(), rows)
        design = design.replace(rows=Rows(design.rows.size, index, unique=False))
    else:
        design = jax.tree.map(lambda x: _last(x, rows), as_entries(design))
    if isinstance(noise, Diagonal):
        noise = Diagonal(_last(noise.diagonal(), rows, 1), None, True)
    elif noise is not None:
        noise = Dense(_corner(densified(noise), rows), True)
    return evidence.replace(
        design=design,
        residual=_last(evidence.residual, rows),
        size=_last(evidence.size, rows),
        noise=noise,
        mask=Rows(rows, None, _last(evidence.seen, rows)),
    )


def as_earlier(factor: CholeskyFactor, old: Evidence, rows: int) -> Earlier:
    """The work on old readings, which `resized` has left in so many rows."""
    assert old.variances is not None
    jitter, seen, noise = (
        _last(x, rows) for x in (factor.jitter, old.seen, old.variances)
    )
    return Earlier(factor.frozen, jitter, seen, noise, factor.valid)


def extended(
    innovation: Operator, evidence: Evidence, afresh: Callable[[], CholeskyFactor]
) -> CholeskyFactor:
    """Border the earlier factor: O(m²) for each new row.

    It starts afresh if a new reading was pooled with an old one, or if the whole is
    nearly singular.
    """
    assert evidence.earlier is not None and evidence.variances is not None
    earlier, (m, _) = lax.stop_gradient(evidence.earlier), innovation.shape
    old, jitter, seen, variances, valid = earlier
    dtype, k = innovation.dtype, len(seen)
    border = lax.stop_gradient(innovation.block(Rows(m), Rows(m, jnp.arange(k, m))))
    side = _last(dense.solve_lower(old, _last(border[:k], len(old))), k)
    corner = dense.cholesky(border[k:] - dense.matmul(side.T, side))
    upper = _corner(old.T, k, m - k)
    lower = lax.dynamic_update_slice(upper, jnp.vstack([side, corner.T]), (0, k)).T

    same = (evidence.seen[:k] == seen) & (~seen | (evidence.variances[:k] == variances))
    size = roundoff.units_of(lax.stop_gradient(innovation.magnitude()))
    least = roundoff.least_eigenvalue(dtype, m, refinable=True)
    sound = jnp.all(same) & (valid == 1) & cholesky.is_definite(lower, size, least)
    parts = jnp.pad(jitter, (0, m - k)), jnp.ones((), dtype), lower

    def start_again() -> tuple[Array, Array, Array]:
        factor = afresh()
        return factor.jitter, factor.valid, factor.frozen

    if effort.reached(Effort.CAREFUL):
        parts = rarely(~sound, start_again, lambda: parts)
        sound = jnp.array(True)
    factor = CholeskyFactor(parts[0], parts[1], densified(innovation), parts[2])
    return dataclasses.replace(factor, valid=factor.valid * unless_doubtful(sound))
