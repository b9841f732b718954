"""The update in precision form: `inv(Q)` becomes `inv(Q + Hᵀ R⁻¹ H)`."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._core.algebra import Sum, add, guarded
from .._core.dense import Dense, is_dense
from .._core.diagonal import Diagonal
from .._core.factor import Factor, Need, Scalar, Vector, frozen
from .._core.general import densified, factor_of, holding, times
from .._core.inverse import (
    PINNED,
    Inverse,
    invert,
    off_zero,
    precision_factor,
    softness,
)
from .._core.low_rank import LowRankUpdate
from .._core.operator import Operator
from .._core.products import Congruence, congruence
from .._core.refusal import Guard, about, as_guard, require
from .._core.restriction import Masked, masked, principal, submatrix
from .._core.rows import Rows
from .._numerics import dense, lu, roundoff, sizes
from .._numerics.regularise import exceeds
from .._numerics.roundoff import agreement, epsilon, positive_or_one
from .evidence import CONTRADICTION, LOG_2PI, Evidence, Readings, Update

UNRESOLVED = (
    "The data fix some combinations of variables so much more tightly than others that "
    "rounding loses the rest. Give `H` as a dense array, or nearly exact rows a noise "
    "of exactly zero."
)
STRETCHED = (
    "The result would miss rows of `H` that have a noise of zero, which are taken as "
    "stiff springs here. Give them a small `noise`."
)
NO_WEIGHT = "Some of the data are exact, so they have no finite precision."


def update_in_precision_form(prior: Inverse, evidence: Evidence) -> Update | None:
    """None for a few dense or exact rows, which suit the covariance form better."""
    readings = evidence.by_variable()
    if readings is not None:
        return read_variables(prior, readings)
    (m, n), design, noise = evidence.design.shape, evidence.design, evidence.noise
    if noise is None or isinstance(design, Dense) or isinstance(noise, Dense):
        return None
    like = noise if isinstance(noise, Diagonal) else invert(noise)
    total = informed(prior.precision, design, like)
    turns_dense = type(total) is Sum and m < n
    if not isinstance(noise, Diagonal | Inverse):  # It may be singular.
        modest = sizes.is_small(m) or not sizes.is_tall(m, n)
        turns_dense |= modest and (type(total) is Sum or is_dense(total))
    if (evidence.some_exact or turns_dense) and sizes.fits_in_reserve(m, m):
        return None
    return read_combinations(prior, evidence)


def noise_weight(evidence: Evidence) -> Operator:
    """The inverse of the noise on the rows that were seen, and zero elsewhere."""
    noise, mask = evidence.noise, evidence.mask
    if noise is None:
        noise = Diagonal(jnp.zeros((), evidence.design.dtype), mask.size)
    if isinstance(noise, Diagonal):
        values = (
            noise.values if mask.keep is None else jnp.where(mask.keep, noise.values, 1)
        )
        weight = require(values > 0, NO_WEIGHT) / values
        return Diagonal(
            weight if mask.keep is None else mask.keep * weight, mask.size, True
        )
    inverse = invert(masked(noise, mask)).promised()
    return inverse if mask.keep is None else Masked(inverse, mask, 0.0)


def softened(evidence: Evidence) -> Evidence:
    """Structured noise that can be inverted: if singular, it gains √ε of itself."""
    noise = evidence.noise
    if noise is None or isinstance(noise, Diagonal | Inverse):
        return evidence
    fixed = frozen(noise)
    with about("noise"):
        jitter = factor_of(
            masked(fixed, evidence.mask), Need.SEMIDEFINITE
        ).added_jitter()
    if jitter is None:
        return evidence
    size = roundoff.units_of(fixed.magnitude())
    floor = jnp.where(jitter > 0, epsilon(noise.dtype) ** 0.5 * size, 0)
    totals = [add(noise, Diagonal(x, len(floor), True)) for x in (floor, floor.max())]
    kept = (total for total in totals if type(total) is type(noise))
    return evidence.replace(noise=next(kept, noise))


def informed(precision: Operator, design: Operator, weight: Operator) -> Operator:
    """`Q + Hᵀ W H`. Dense rows stay apart, since adding them in could round Q away."""
    pullback = design.transpose()
    if not isinstance(design, Dense):
        return add(precision, congruence(pullback, weight))
    if is_dense(precision):
        return Sum(precision, Congruence(pullback, weight))
    core = weight.diagonal() if isinstance(weight, Diagonal) else densified(weight)
    return LowRankUpdate(precision, design.matrix.T, core, positive=True)


def precision_log_evidence(
    prior: Inverse, updated: Factor, shift: Vector, data_terms: Scalar
) -> Scalar:
    """`data_terms` is −2 log p(y | x) at the posterior mean."""
    energy = jnp.sum(shift * times(prior.precision, shift))
    proper, flat = _without_flat_variables(prior)
    volume = updated.logdet() - precision_factor(proper).logdet() - flat * LOG_2PI
    return -0.5 * (data_terms + energy + volume)


def _without_flat_variables(cov: Inverse) -> tuple[Operator, Scalar | int]:
    """The free precision with 1 for each row of zeros, and how many those are."""
    filled = cov.filled()
    if filled is None:
        return cov.free_precision(), 0
    count = jnp.sum(cov.unpinned(filled[1]), dtype=cov.dtype)
    return masked(filled[0], cov.free), count


def _scaled_away(prior: Inverse) -> tuple[Inverse, Scalar | None]:
    """The prior with no gain, and the result's gain: 0 if the prior's was."""
    if prior.gain is None:
        return prior, None
    present = (prior.gain != 0) | (roundoff.nudge(prior.gain) > 0)
    return prior.without_gain(), present.astype(prior.dtype)


def _holding(cov: Inverse, matrix: Operator, factor: Factor) -> Inverse:
    """With the factor of its free precision. Guards go to a gain, and keep it."""
    gain = jnp.ones((), cov.dtype) if cov.gain is None else cov.gain
    return cov.replace(precision=holding(matrix, factor), gain=gain)


def nudged(noise: Readings, scale: Readings) -> Readings:
    """The noise, with its zeros moved just enough to carry a derivative."""
    return noise + lax.stop_gradient(
        jnp.where(noise == 0, roundoff.nudge(noise) * scale, 0)
    )


def read_variables(
    given: Inverse,
    data: Evidence,
    with_weights: Callable[[Operator, Scalar], Operator] | None = None,
    *,
    keep_factor: bool = False,
) -> Update:
    """Noisy readings add to the diagonal, and exact ones pin their variables.

    A structure that takes equal noise in its own way passes that as `with_weights`.
    """
    prior, gain = _scaled_away(given)
    value, seen, soft = data.residual, data.seen, softness(prior.precision)
    was_free = jnp.ones_like(seen) if prior.free is None else prior.free.flags()
    noise, free, precision = data.noise, prior.free, prior.precision.replace()
    if noise is None:
        variance, exact = jnp.zeros_like(value), seen
        free = data.mask.others() if free is None else free.keeping(data.mask.others())
    elif (
        isinstance(noise, Diagonal)
        and noise.uniform
        and (with_weights or data.mask.keep is None)
    ):
        # Equal noise keeps structures that pins, or a varying diagonal, would break.
        even = off_zero(noise.values, jnp.min(soft))
        variance, exact = jnp.full_like(value, even), jnp.zeros_like(seen)
        if with_weights is None:
            precision = add(precision, Diagonal(1 / even, len(value), True))
            present = (nudged(noise.values, jnp.min(soft)) > 0).astype(value.dtype)
            gain = present if gain is None else gain * present
        else:
            precision = with_weights(precision, 1 / even)
    else:
        variance = nudged(noise.diagonal(), soft)
        exact = seen & (variance == 0)
        weights = (seen & ~exact) / positive_or_one(variance)
        precision = add(precision, Diagonal(weights, None, True))
        unpinned = Rows(len(value), None, ~exact)
        free = unpinned if free is None else free.keeping(unpinned)

    cov = Inverse(precision.promised(), free, gain, True)
    proper, still_flat = _without_flat_variables(cov)
    factor, noisy = precision_factor(proper), seen & ~exact
    safe = jnp.where(noisy, variance, 1)
    # Solving for the step from each tight reading keeps the digits of its misfit.
    start = (was_free & seen & (variance < soft)) * value
    force = noisy * (value - start) / safe - times(prior.precision, start)
    step = cov.unpinned(factor.solve(cov.unpinned(force)[:, None])[:, 0])
    movable = was_free if given.gain is None else was_free & (given.gain != 0)

    def posterior() -> tuple[Vector, Operator]:
        agrees = jnp.abs(value) <= agreement(data.size)
        valid = require(agrees | movable | ~exact, CONTRADICTION)
        kept = _holding(cov, proper, factor) if keep_factor else cov
        return valid * (start + step), guarded(kept, valid)

    def log_evidence() -> Scalar:
        misfit = jnp.sum(noisy * (value - start - step) ** 2 / safe + jnp.log(safe))
        terms = misfit + (data.count + still_flat) * LOG_2PI
        valid = require(movable | ~exact, PINNED)
        return valid * precision_log_evidence(prior, factor, start + step, terms)

    return Update(posterior, log_evidence, None, lambda: _holding(cov, proper, factor))


def pin_and_drop(given: Inverse, data: Evidence, kept: Rows) -> tuple[Vector, Operator]:
    """A conditional of a precision with no pins: `−Q_aa⁻¹ Q_ab y` and `inv(Q_aa)`."""
    prior, gain = _scaled_away(given)
    assert data.rows is not None and prior.free is None
    cov = Inverse(principal(prior.precision, kept), None, None, True)
    pull = submatrix(prior.precision, kept, data.rows).matmul(data.residual[:, None])
    if gain is not None:
        agrees = jnp.abs(data.residual) <= agreement(data.size)
        gain *= require(agrees | (given.gain != 0), CONTRADICTION)
        pull *= as_guard(gain)
    return -cov.matmul(pull)[:, 0], cov.replace(gain=gain)


def read_combinations(
    given: Inverse, data: Evidence, *, keep_factor: bool = False
) -> Update:
    """Many structured rows, each with a weight."""
    prior, gain = _scaled_away(given)
    design, evidence = data.design, weighable(prior, data)
    weight = noise_weight(evidence)
    cov = Inverse(
        informed(prior.precision, design, weight).promised(), prior.free, gain, True
    )
    matrix = cov.free_precision()
    factor = precision_factor(matrix)
    kept = _holding(cov, matrix, factor) if keep_factor else cov
    force = design.transpose().matmul(weight.matmul(evidence.residual[:, None]))
    shift = cov.unpinned(factor.solve(cov.unpinned(force)))[:, 0]
    # The sum is stored rounded, so its rounding must not rival the prior anywhere.
    added = lax.stop_gradient(cov.precision.magnitude() - prior.precision.magnitude())
    added = cov.unpinned(jnp.maximum(added, 0))
    clear = exceeds(factor.solve, added, 16 * epsilon(added.dtype))
    valid = require(clear | jnp.any(jnp.isnan(shift)), UNRESOLVED)
    miss = evidence.after(shift).residual[:, None]
    valid *= _verify_springs(data, miss[:, 0], weight)

    def log_evidence() -> Scalar:
        assert evidence.noise is not None
        with about("noise"):
            spread = factor_of(masked(evidence.noise, evidence.mask), Need.DEFINITE)
        terms = jnp.sum(miss * weight.matmul(miss)) + spread.logdet()
        terms += evidence.count * LOG_2PI
        return valid * precision_log_evidence(prior, factor, shift, terms)

    return Update(
        lambda: (valid * shift, guarded(kept, valid)),
        log_evidence,
        None,
        lambda: _holding(cov, matrix, factor),
    )


def _verify_springs(data: Evidence, miss: Readings, weight: Operator) -> Guard:
    """A spring that is rather soft holds energy. One that is very soft gives way."""
    if data.variances is None:
        return 1.0
    miss, bound = (data.variances == 0) * miss, epsilon(miss.dtype) ** 0.25
    strained = miss**2 * weight.diagonal() > 100 * bound
    slack = jnp.abs(miss) > 3 * bound * jnp.max(jnp.abs(data.size), initial=0)
    return require(~(strained | slack), STRETCHED)


def weighable(prior: Inverse, evidence: Evidence) -> Evidence:
    """With a noise that can be inverted."""
    design, noise = evidence.design, evidence.noise
    if isinstance(noise, Diagonal):
        return evidence.replace(noise=_stiff_springs(prior, design, noise))
    return softened(evidence)


def _row_softness(design: Operator, soft: Vector) -> Readings:
    """`Σⱼ Hᵢⱼ² softⱼ`: how far each row could move with the other variables held."""
    squares = design._entrywise(jnp.square)
    if squares is not None:
        return lax.stop_gradient(times(squares, soft))
    return lax.stop_gradient(congruence(design, Diagonal(soft)).diagonal())


def _stiff_springs(prior: Inverse, design: Operator, noise: Diagonal) -> Diagonal:
    """Exact rows as springs far stiffer than the variables that are free."""
    soft = softness(prior.precision)
    if noise.uniform:
        image = design.matmul(prior.unpinned(roundoff.probe(len(soft), soft.dtype)))
        scale = jnp.min(soft) * jnp.mean(image**2)
    else:
        # A vague coefficient is no longer soft once noisy rows have read it.
        weights = (noise.values > 0) / positive_or_one(noise.values)
        soft /= 1 + soft * _row_softness(design.transpose(), weights)
        scale = _row_softness(design, prior.unpinned(soft))
    return with_floor(noise, positive_or_one(scale))


def with_floor(noise: Diagonal, scale: Array) -> Diagonal:
    """Zero noise as √ε of `scale`, which balances its bias against rounding."""
    share = jnp.maximum(epsilon(noise.dtype) ** 0.5, roundoff.nudge(noise.values))
    floor = lax.stop_gradient(jnp.where(noise.values == 0, share * scale, 0))
    return Diagonal(noise.values + floor, noise.size, True)


def stiffened(given: Inverse, evidence: Evidence) -> tuple[Inverse, Diagonal, Evidence]:
    """Move part of each reading's weight into the prior, which may be what anchors it.

    That part is no stiffer than the prior, so adding it rounds nothing away. Returns
    the new prior, the weights that moved, and the evidence with the noise that is left.
    """
    prior, design, noise = given.without_gain(), evidence.design, evidence.noise
    (m, n), soft = design.shape, softness(prior.precision)
    unit = Diagonal(jnp.ones(m, prior.dtype), None, True)
    if type(informed(prior.precision, design, unit)) is Sum and sizes.fits_in_reserve(
        m, n
    ):
        design = Dense(densified(design))
    if isinstance(design, Dense):
        flat = 1 / positive_or_one(
            jnp.max(lax.stop_gradient(design.matrix) ** 2, axis=0, initial=0)
        )
        soft = jnp.where(prior.precision.magnitude() > 0, soft, flat)
    slack = positive_or_one(_row_softness(design, soft))
    if noise is None:
        weights = evidence.seen / slack
    elif isinstance(noise, Diagonal):
        weights = evidence.seen / jnp.maximum(
            slack, 2 * lax.stop_gradient(noise.values)
        )
        noise = Diagonal(noise.values / (1 - noise.values * weights), None, True)
    else:
        matrix = densified(masked(noise, evidence.mask))
        own = positive_or_one(lax.stop_gradient(dense.diagonal(matrix)))
        bound = jnp.sum(
            jnp.abs(lax.stop_gradient(matrix)) * jnp.sqrt(own[:, None] / own), 1
        )
        weights = evidence.seen / jnp.maximum(slack, 2 * bound)
        root = jnp.sqrt(positive_or_one(weights))
        scaled = root[:, None] * matrix * root
        kept = dense.add_diagonal(-scaled * evidence.seen, 1)
        left = lu.solve(kept, lu.factorise(kept), scaled) / root[:, None] / root
        noise = Dense(dense.symmetrize(left), True)
    moved = Diagonal(weights, None, True)
    precision = informed(prior.precision, design, moved)
    if type(precision) is Sum and not is_dense(precision):  # Too large to go dense.
        return prior, Diagonal(0 * weights), evidence
    return (
        Inverse(precision, prior.free, None, True),
        moved,
        evidence.replace(noise=noise),
    )
