"""The update of a prior with flat directions: `x = z + F β`, where z is proper.

With β known, the data update z as usual. So z's update is applied to the data and to
each column of `G = H F`, and β is then fitted to what those leave (Rasmussen and
Williams 2006, section 2.7). The posterior is that of z, plus a low rank for β.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._core import rules
from .._core.directions import Directions
from .._core.factor import (
    Columns,
    Factor,
    Need,
    Scalar,
    Vector,
    spoiled,
    without_jitter,
)
from .._core.flat import Flat, is_lifting, lifted, split_flat, without_zero_rows
from .._core.general import dense_root, factor_of
from .._core.inverse import Inverse
from .._core.low_rank import LowRankUpdate
from .._core.operator import Operator
from .._core.refusal import (
    PRECISION,
    SINGULAR,
    Guard,
    about,
    guard_of,
    require,
    require_finite,
    unless_cancelled,
    unless_doubtful,
)
from .._core.rows import Rows
from .._core.stored import Stored
from .._core.trend import Fit, Trend
from .._core.zero import Zero
from .._numerics import effort, roundoff, sizes
from .._numerics.batching import each_and_first
from .._numerics.dense import matmul
from .at_hand import at_hand
from .covariance_form import Data, innovation_cov
from .data_factor import data_factor, restored, stored_for
from .evidence import LOG_2PI, Evidence, Readings, Update, guarded_update
from .feedback import joined_update
from .posterior import Posterior, update_in_covariance_form
from .rewritten import Rewritten
from .unnesting import unnested
from .update import closed_form, update


class Estimate(NamedTuple):
    """What data with a flat trend say of some variables."""

    shifts: Columns
    """For each data set."""
    spread: Columns
    """A root of the covariance that estimating the trend adds."""
    flat: Directions
    detrended: Data
    """The data less a rough fit of their trend."""
    weights: Data
    """`S⁻¹` times the data less their trend."""
    fit: Fit


def estimate(
    trend: Trend,
    directions: Directions,
    data: Data,
    respond: Callable[[Data], tuple[Columns, Data]],
) -> Estimate:
    """`respond` gives the shifts and weights of columns of data, with no trend."""
    start, count = trend.rough_fit(data), data.shape[1]
    rest, graded = data - matmul(trend.read, start), trend.graded(directions.values)
    before, after = (jnp.max(jnp.abs(x), axis=0, initial=0) for x in (data, rest))
    valid = unless_cancelled(after, before)
    # Where a column spans decades, a fit that weighs its rows alike adds to the data.
    worse = after > 32 * before
    valid *= unless_cancelled(before, 32 * after, refinable=True)
    start, rest = jnp.where(worse, 0, start), jnp.where(worse, data, rest)
    shifts, weights = respond(jnp.hstack([rest, trend.read]))
    solved, moved = weights[:, count:], graded - shifts[:, count:]
    fit = trend.fitted(solved)
    flat, dual = fit.left_flat(directions, moved), fit.known(solved)
    spread, step = fit.known(fit.shortest(moved, flat)), matmul(dual.T, rest)
    fitted = matmul(fit.shortest(graded, flat), start) + matmul(spread, step)
    return Estimate(
        valid * (shifts[:, :count] + fitted),
        spread,
        flat,
        rest,
        weights[:, :count] - matmul(dual, step),
        fit,
    )


class _Proper:
    """The update of z: by the structure's own method, or else by a factor."""

    cov: Operator
    factor: Factor | None = None
    constant: Callable[[], Scalar]
    """The log density of data that are zero."""

    def __init__(self, prior: Operator, evidence: Evidence, stored: Stored | None):
        self.prior, self.evidence, self.stored = prior, evidence, stored

    def by_its_own_update(
        self, data: Data, bare: tuple[range, ...]
    ) -> tuple[Columns, Data] | None:
        """The weights are the slope of the evidence, which every update can give."""
        (m, n), prior = self.evidence.design.shape, self.prior
        tall = self.evidence.rows is None and sizes.is_tall(m, n)
        idle = np.fromiter(itertools.chain(*bare), int)
        evidence = self.evidence.replace(
            design=self.evidence.design._less_columns(idle)
        )
        general = update if tall or isinstance(prior, Inverse) else closed_form

        def updated(residual: Readings) -> Update | None:
            size = self.evidence.size + jnp.abs(lax.stop_gradient(residual))
            return general(prior, evidence.replace(residual=residual, size=size))

        def score(residual: Readings) -> tuple:
            found = updated(residual)
            assert found is not None
            return found.log_evidence(), found.posterior()

        def one(residual: Readings) -> tuple[tuple, tuple]:
            found = updated(residual)
            if found is None:
                return (None, None), (None, None)
            if found.weights is not None:
                shift, cov = found.posterior()
                cov = found.factorised() if found.factorised else cov
                return (shift, found.weights()), (cov, found.log_evidence())
            slope = eqx.filter_value_and_grad(score, has_aux=True)
            (value, (shift, cov)), gradient = slope(residual)
            return (shift, -self.evidence.mask.take(gradient)), (cov, value)

        columns = jnp.pad(data.T, ((1, 0), (0, 0)))
        (shifts, weights), (cov, value) = each_and_first(one, columns)
        if cov is None:
            return None
        self.cov, self.constant = cov, lambda: value
        return shifts[1:].T, weights[1:].T

    def by_a_factor(self, data: Data) -> tuple[Columns, Data]:
        prior, evidence = at_hand(self.prior), self.evidence
        self.factor = factor = (
            data_factor(prior, evidence, Need.SEMIDEFINITE)
            if self.stored is None
            else restored(self.stored, self.prior, evidence)
        )
        every, one = Rows(prior.shape[0]), jnp.ones((), prior.dtype)
        cov = Posterior(prior, evidence, every, one, Stored.for_this_call(factor))

        def constant() -> Scalar:
            with about("covariance"):
                logdet = without_jitter(factor).logdet()
            return -0.5 * (logdet + evidence.count * LOG_2PI)

        self.cov, self.constant = cov, constant
        return cov.form().shift(data)


class _Solution(NamedTuple):
    proper: _Proper
    estimate: Estimate
    whole: Flat
    """The posterior covariance."""
    valid: Guard

    @classmethod
    def of(
        cls, prior: Flat, evidence: Evidence, stored: Stored | None, lift: bool = True
    ) -> "_Solution":
        base, directions, m = prior.finite, prior.directions, len(evidence.mask)
        valid = require_finite(directions.columns, "basis")
        exact = evidence.known_exact
        lifting = lift and is_lifting(base, m, exact)
        base = at_hand(base) if lifting else base
        seen = directions.through(evidence.design).take(evidence.mask)
        stiff, variances = _stiffness(base, evidence, lifting)
        if lift and not effort.is_careful():
            valid *= unless_doubtful(
                ~(stiff & roundoff.is_differentiated(evidence.noise))
            )
        trend = Trend.of(seen, variances)
        if lifting:
            columns = trend.live * trend.graded(directions.values)
            base = lifted(base, (stiff | evidence.has_exact_rows()) * columns)
            evidence, stored = evidence.replace(earlier=None), None
        alone = isinstance(prior.base, Zero) and not (lifting or exact)
        proper = _Proper(prior.base if alone else base, evidence, stored)

        def respond(data: Data) -> tuple[Columns, Data]:
            own = (
                None
                if lifting or stored
                else proper.by_its_own_update(data, prior.bare)
            )
            return own or proper.by_a_factor(data)

        found = estimate(trend, directions, evidence.residual[:, None], respond)
        finite = LowRankUpdate(proper.cov, valid * evidence.settled(found.spread))
        return cls(proper, found, Flat(finite, found.flat), valid)

    @classmethod
    def of_zeros(cls, prior: Flat, evidence: Evidence) -> "_Solution":
        """For the zeros of a precision. It is always compiled, so it is kept short."""
        base = at_hand(prior.base)
        with about("covariance"):
            factor = dense_root(innovation_cov(base, evidence))
        with about(PRECISION):  # Then the attempt before this one had the last word.
            factor = spoiled(
                factor, require(jnp.any(prior.directions.reached()), SINGULAR)
            )
        return cls.of(
            prior.replace(base=base), evidence, Stored.for_this_call(factor), False
        )

    def shift(self) -> Vector:
        found, proper = self.estimate, self.proper
        valid = self.valid * guard_of(found.spread) * guard_of(found.weights)
        if proper.factor is not None:
            form, weights = proper.cov.form(), found.weights[:, 0]  # type: ignore[attr-defined]
            data = proper.evidence.replace(residual=found.detrended[:, 0])
            magnitude = form.innovation.magnitude()
            valid *= data.verify_fit(
                proper.factor, weights, magnitude, form.misfit(weights)
            )
        return valid * found.shifts[:, 0]

    def log_evidence(self) -> Scalar:
        found = self.estimate
        distance = (
            guard_of(found.shifts)
            * self.valid
            * jnp.sum(found.detrended * found.weights)
        )
        return self.proper.constant() - 0.5 * (distance + found.fit.log_volume())


def _stiffness(
    base: Operator, evidence: Evidence, lifting: bool
) -> tuple[Array, Readings | None]:
    """Whether a reading that only the trend explains outweighs all others by far.

    Also how widely each reading varies, which a careful attempt weighs it by.
    """
    rows, noise, stiff = evidence.rows, evidence.variances, jnp.array(False)
    cheap, wider = (
        rows is not None and base._has_cheap_diagonal(),
        jnp.zeros((), base.dtype),
    )
    if cheap and rows is not None and noise is not None:
        own = lax.stop_gradient(rows.take(base.magnitude()))
        least = jnp.min(jnp.where(own > 0, own, jnp.inf), initial=jnp.inf)
        bare = evidence.seen & (own == 0) & (noise < 1e-3 * least) & (least < jnp.inf)
        stiff, wider = jnp.any(bare), jnp.where(bare & lifting, least, 0)
    if not effort.is_careful():
        return stiff, None
    if lifting or cheap:
        return stiff, innovation_cov(base, evidence).magnitude() + wider
    return stiff, noise


class FlatPosterior(Rewritten):
    """The finite part of a posterior whose prior is `Flat`, or may turn out to be.

    In the second case no `Flat` holds it, so it refuses an infinite variance itself.
    """

    def _flat_prior(self) -> Flat | None:
        return split_flat(self.prior)

    def _is_proper(self) -> bool:
        return self._flat_prior() is None

    def _write(self) -> Operator | None:
        prior = self._flat_prior()
        if prior is None:
            return None
        if isinstance(self.prior, Flat):
            return _Solution.of(prior, self.model, self.innovation).whole.base
        return _Solution.of_zeros(prior, self.model).whole

    def factor(self, need: Need) -> Factor:
        written = self._written()
        if written is None:
            return super().factor(need)
        if sizes.fits_in_reserve(*self.shape):
            return Operator.factor(self, need)
        return factor_of(written, need)

    def verify(self, need: Need, rows: Rows) -> Guard:
        if self._is_proper():
            return super().verify(need, rows)
        return self.guard() * self._verify_prior(need, rows)

    def plan(self) -> str:
        if not isinstance(self.prior, Flat):
            return super().plan()
        return "lazy: the posterior of the rest of the prior, plus a low rank"


def _in_flat_form(given: Operator, prior: Flat, evidence: Evidence) -> Update:
    def solution() -> _Solution:
        if given is not prior:
            return _Solution.of_zeros(prior, evidence)
        return effort.once(
            (prior, evidence), lambda: _Solution.of(prior, evidence, None)
        )

    def posterior() -> tuple[Vector, Operator]:
        found, model = solution(), evidence.without_data()
        shift, proper = found.shift(), found.proper
        valid, stored = jnp.asarray(guard_of(shift), shift.dtype), None
        if proper.factor is not None and proper.prior is given.children()[0]:
            stored = stored_for(proper.factor, proper.prior, model)
        cov = FlatPosterior(given, model, Rows(len(shift)), valid, stored)
        whole = Flat(cov, found.whole.directions.rounded(), True)
        return valid * shift, whole if given is prior else cov

    return Update(
        posterior, lambda: solution().log_evidence(), None, lambda: solution().whole
    )


@rules.updates.register(Flat, priority=200)
def _update(prior: Flat, evidence: Evidence) -> Update:
    if prior.inherited and isinstance(prior.base, FlatPosterior):
        found = joined_update(prior.base, evidence)
        if found is not None:
            return found
    base, valid = unnested(prior.base, evidence)
    prior = prior.replace(base=base, inherited=False)
    return guarded_update(_in_flat_form(prior, prior, evidence), valid)


@rules.improper_updates.register(Operator)
def _update_a_precision(prior: Operator, evidence: Evidence) -> Update | None:
    """A precision whose zeros are traced is flat too."""
    if without_zero_rows(prior) is None:
        return None
    parts = split_flat(prior)
    if parts is not None:
        return _in_flat_form(prior, parts, evidence)
    return update_in_covariance_form(prior, evidence, FlatPosterior)
