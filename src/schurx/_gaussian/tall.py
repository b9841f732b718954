"""Far more readings than variables, pooled into one for each variable."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._core.dense import Dense
from .._core.dense_factor import CholeskyFactor
from .._core.factor import Need, Scalar, Vector
from .._core.general import densified, factor_of, times
from .._core.inverse import Inverse
from .._core.operator import Operator
from .._core.products import congruence
from .._core.refusal import PRECISION, SINGULAR, about, require
from .._core.restriction import masked
from .._core.rows import Rows
from .._numerics import dense, effort, lapack, lu, roundoff, sizes
from .._numerics.dense import matmul
from .._numerics.effort import Effort
from .._numerics.roundoff import positive_or_one
from .evidence import CONTRADICTION, LOG_2PI, Evidence, Normalised
from .precision_form import UNRESOLVED, noise_weight, softened


def compressed(prior: Operator, evidence: Evidence) -> Normalised:
    """n rows in place of m, in O(mn²), if m is far larger."""
    m, n = evidence.design.shape
    stored = isinstance(evidence.design, Dense)
    # Dense noise is as large as the matrix that pooling would avoid.
    correlated = evidence.variances is None
    held = isinstance(evidence.noise, Dense) or (correlated and sizes.is_small(m))
    worthwhile = (stored or sizes.is_quick_to_check(n)) and not held
    if evidence.rows is not None or not (sizes.is_tall(m, n) and worthwhile):
        return Normalised(evidence)
    if _can_eliminate(evidence):
        return _by_elimination(evidence, _stiffness(prior))
    return _by_normal_equations(
        softened(evidence), _stiffness(prior), effort.is_careful()
    )


def without_surplus(prior: Operator, evidence: Evidence) -> Normalised:
    """At most n rows, in a careful attempt: more would cancel only to round-off."""
    m, n = evidence.design.shape
    if m > n > 0 and isinstance(evidence.design, Dense) and _can_eliminate(evidence):
        return _by_elimination(evidence, _stiffness(prior))
    return Normalised(evidence)


def _can_eliminate(evidence: Evidence) -> bool:
    design = evidence.design
    held = isinstance(design, Dense) or sizes.fits_in_reserve(*design.shape)
    return effort.reached(Effort.CAREFUL) and held and evidence.variances is not None


def _stiffness(prior: Operator) -> Vector:
    if isinstance(prior, Inverse):
        return lax.stop_gradient(prior.without_gain().precision.magnitude())
    return lax.stop_gradient(1 / positive_or_one(prior.magnitude()))


def _evidence(design: Array, residual: Vector, size: Vector, noise: Array) -> Evidence:
    return Evidence(
        Dense(design), residual, size, Dense(noise, True), Rows(len(design))
    )


def _by_normal_equations(
    evidence: Evidence, stiffness: Vector, final: bool
) -> Normalised:
    """With `Hᵀ R⁻¹ H = L Lᵀ`, the data say `L⁻¹ Hᵀ R⁻¹ y = Lᵀ x` plus unit noise."""
    design, n = evidence.design, len(stiffness)
    weight, pullback = noise_weight(evidence), design.transpose()
    information = densified(congruence(pullback, weight))
    magnitude = dense.diagonal(information) + final * stiffness
    factor = CholeskyFactor.of(information, magnitude, Need.SEMIDEFINITE, not final)
    valid = require(factor.jitter <= 0.01 * stiffness, UNRESOLVED)

    def whitened(residual: Array) -> Array:
        return factor.whiten(pullback.matmul(weight.matmul(residual[:, None])))

    data = whitened(evidence.residual)
    fit = dense.solve_lower(factor.lower, data, transpose=True)[:, 0]
    miss = evidence.after(fit).residual
    # The normal equations square the condition number; this wins the digits back.
    data = valid * (data + whitened(miss))[:, 0]

    def log_remainder() -> Scalar:
        assert evidence.noise is not None
        spread = factor_of(
            masked(evidence.noise, evidence.mask), Need.DEFINITE
        ).logdet()
        misfit = jnp.sum(miss * times(weight, miss))
        return -0.5 * (misfit + spread + (evidence.count - n) * LOG_2PI)

    unit = jnp.eye(n, dtype=data.dtype)
    pooled = _evidence(factor.lower.T, data, jnp.abs(data), unit)
    return Normalised(pooled, log_remainder if evidence.noise else lambda: jnp.nan)


def _by_elimination(evidence: Evidence, stiffness: Vector) -> Normalised:
    """Keep the n rows that say most, and merge the others into them as `pooled` does.

    Pivoting makes every row a modest combination C of those, so `Cᵀ R⁻¹ C` is well
    conditioned however the columns or the noise are (Peters and Wilkinson's method).
    """
    n, dtype, H = len(stiffness), stiffness.dtype, densified(evidence.design)
    # One rounding of the prior, as n more readings, gives any design its full rank.
    level = jnp.maximum(roundoff.epsilon(dtype), roundoff.nudge(H) ** 1.5)
    proper, zeros = stiffness > 0, jnp.zeros(n, dtype)
    faint = 1 / (level * positive_or_one(stiffness))
    H = jnp.concatenate([evidence.mask.take(H), jnp.eye(n, dtype=dtype)])
    y, size = (jnp.concatenate([x, zeros]) for x in (evidence.residual, evidence.size))
    noise = jnp.concatenate([evidence.variances, faint])  # type: ignore[list-item]
    seen = jnp.concatenate([evidence.seen, proper])

    weights = _pivot_weights(*lax.stop_gradient((H, noise)), seen, stiffness)
    best = Rows(len(H), lapack.lu(weights[:, None] * H)[1][:n])
    with about(PRECISION):
        valid = require(best.take(seen), SINGULAR)
    kept, own, unit = best.take(H), best.take(noise), 1 / best.take(weights)
    scaled = (kept / unit[:, None]).T
    mix = lu.solve(scaled, lu.factorise(scaled), H.T).T  # C, on pivots of unit noise

    others = seen & ~best.mask().flags()
    noisy, repeats = others & (noise > 0), others & (noise == 0)
    safe = jnp.where(noisy, noise, 1)
    miss = y - matmul(mix, (best.take(y) / unit)[:, None])[:, 0]
    terms = size + matmul(jnp.abs(mix), (best.take(size) / unit)[:, None])[:, 0]
    agree = jnp.abs(miss) <= roundoff.leeway(dtype) * terms
    valid *= require(agree | ~repeats, CONTRADICTION)

    information = matmul(mix.T, (noisy / safe)[:, None] * mix)
    pull = matmul(mix.T, (noisy * miss / safe)[:, None])
    share = own / unit**2
    growth = dense.add_diagonal(share[:, None] * information, 1)
    frozen = lu.factorise(growth)
    pooled = lu.solve(growth, frozen, jnp.diag(share))
    # An exact row stays exact, and keeps its derivative.
    pooled -= lax.stop_gradient(jnp.where((own == 0)[:, None], pooled, 0))
    pooled = dense.symmetrize(pooled)
    value = best.take(y) + unit * matmul(pooled, pull)[:, 0]

    def log_remainder() -> Scalar:
        rest = jnp.sum(noisy * (miss**2 / safe + jnp.log(safe) + LOG_2PI))
        rest += lu.logdet(growth, frozen) - jnp.sum(pull * matmul(pooled, pull))
        added = jnp.sum(proper * (jnp.log(faint) + LOG_2PI))
        return -0.5 * require(~repeats, SINGULAR) * (rest - added)

    merged = _evidence(
        kept, valid * value, best.take(size), unit[:, None] * pooled * unit
    )
    return Normalised(merged, log_remainder)


def _pivot_weights(H: Array, noise: Array, seen: Array, stiffness: Vector) -> Array:
    """1 over the deviation of each row's noise, with stand-ins for 0 and infinity."""
    n, eps = len(stiffness), roundoff.epsilon(H.dtype)
    by_data = 1 / positive_or_one(jnp.max(jnp.abs(H[:-n]), axis=0))
    units = jnp.where(stiffness > 0, lax.rsqrt(positive_or_one(stiffness)), by_data)
    length = positive_or_one(jnp.linalg.norm(H * units, axis=1))
    weights = jnp.where(seen & (noise > 0), lax.rsqrt(positive_or_one(noise)), 0)
    # An exact row outweighs every other, but its round-off does not.
    heaviest = eps**-0.75 * positive_or_one(jnp.max(weights * length))
    weights = jnp.where(seen & (noise == 0), heaviest / length, weights)
    # A flat direction is picked only if nothing but round-off speaks of it.
    junk = 64 * eps * jnp.max(jnp.abs(weights[:, None] * H), axis=0)
    return weights.at[-n:].set(
        jnp.where(seen[-n:], weights[-n:], positive_or_one(junk))
    )
