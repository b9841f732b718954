"""Linear Gaussian evidence, and what an update makes of it."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._core.algebra import guarded
from .._core.diagonal import Diagonal
from .._core.factor import Columns, Factor, Scalar, Vector
from .._core.general import times
from .._core.module import Module
from .._core.operator import Operator
from .._core.picker import Picker
from .._core.refusal import SINGULAR, Guard, require
from .._core.rows import Rows
from .._numerics import effort
from .._numerics.regularise import is_consistent
from .._numerics.roundoff import agreement, epsilon, positive_or_one
from .._numerics.white import white_noise

LOG_2PI = math.log(2 * math.pi)

CONTRADICTION = (
    "The exact observations contradict each other or a singular covariance. If they "
    "are inexact, give them `noise`."
)
NOISE_LOST = (
    "The noise is below the rounding of the covariance, so it counts as none, and the "
    "observations then contradict a singular covariance. Raise the noise."
)

Readings = Float[Array, " m"]


class Update(NamedTuple):
    """What evidence does to a zero-mean prior. Each part is computed on request."""

    posterior: Callable[[], tuple[Vector, Operator]]
    """Gives the shift of the mean, and the covariance."""
    log_evidence: Callable[[], Scalar]
    """Gives the log density of the residual."""
    weights: Callable[[], Readings] | None = None
    """Gives minus its slope in the residual, if that comes cheaper than by autodiff."""
    factorised: Callable[[], Operator] | None = None
    """Gives the covariance with a factor at hand, which must not leave this call."""


def guarded_update(update: Update, valid: Guard) -> Update:
    """The update, spoiled if `valid` is NaN."""

    def posterior() -> tuple[Vector, Operator]:
        shift, cov = update.posterior()
        return valid * shift, guarded(cov, valid)

    return Update(
        posterior, lambda: valid * update.log_evidence(), None, update.factorised
    )


class Earlier(NamedTuple):
    """The factor of the first rows' covariance, and the rows that it was made for."""

    lower: Float[Array, "old old"]
    """Unseen rows have since been added or dropped in front, to leave k."""
    jitter: Float[Array, " k"]
    seen: Bool[Array, " k"]
    variances: Float[Array, " k"]
    valid: Scalar


class Evidence(Module):
    """`residual = design x + ε` for a zero-mean x, with `ε ~ N(0, noise)`.

    By the time that a rule sees it, it has been checked, and independent readings of
    one variable have been pooled.
    """

    design: Operator
    residual: Readings
    """Zero in the rows that were not seen."""
    size: Readings
    """How large the numbers were whose difference the residual is."""
    noise: Operator | None
    """None for exact data."""
    mask: Rows
    """Switches off the rows that were not seen."""
    distinct: bool = eqx.field(static=True, default=False)
    """Whether repeats have been pooled."""
    some_exact: bool = eqx.field(static=True, default=False)
    """Whether some noise is known, before tracing, to be zero."""
    loose: bool = eqx.field(static=True, default=False)
    """Whether to make no provision for a noise near the rounding of the prior."""
    earlier: Earlier | None = None
    """Work that need not be done again, when readings join a posterior's."""

    def replace(self, **changes: object) -> "Evidence":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    @property
    def rows(self) -> Rows | None:
        """The variables that are read, or None if the design is a matrix."""
        if not isinstance(self.design, Picker) or self.design.transposed:
            return None
        picked = self.design.rows
        unique = picked.unique or self.distinct
        return Rows(picked.size, picked.index, unique=unique).keeping(self.mask)

    @property
    def variances(self) -> Readings | None:
        """The noise of each row, or None if rows are correlated."""
        if self.noise is None:
            return jnp.zeros_like(self.residual)
        return self.noise.diagonal() if isinstance(self.noise, Diagonal) else None

    @property
    def seen(self) -> Bool[Array, " m"]:
        return self.mask.flags()

    @property
    def count(self) -> Scalar:
        return jnp.sum(self.seen, dtype=self.residual.dtype)

    def has_exact_rows(self) -> Bool[Array, ""]:
        return jnp.any(self.seen & (self.noise is None or self.noise.diagonal() == 0))

    @property
    def known_exact(self) -> bool:
        """Whether some reading is known, before tracing, to have no noise."""
        return self.noise is None or self.some_exact

    def without_data(self) -> "Evidence":
        blank = jnp.zeros_like(self.residual)
        return self.replace(residual=blank, size=blank, earlier=None)

    def settled(self, x: Columns) -> Columns:
        """`x`, with exact zeros at the variables that were read exactly."""
        rows, noise = self.rows, self.noise
        if rows is None:
            return x
        exact = rows.flags() if noise is None else noise.diagonal() == 0
        known = rows.spread(exact.astype(jnp.int32)) > 0
        return x - lax.stop_gradient(known[:, None] * x)

    def errors(self, key: PRNGKeyArray, count: int) -> Float[Array, "m count"]:
        """Draws of the noise. Unseen rows in front change none of them."""
        noise, shape = self.noise, (len(self.mask), count)
        if noise is None:
            return jnp.zeros(shape, self.design.dtype)
        if not isinstance(noise, Diagonal):
            return self.mask.take(noise.draw(key, count))
        white = white_noise(key, shape, noise.dtype)[::-1]
        return self.mask.take(noise.root().matmul(white))

    def by_variable(self) -> "Evidence | None":
        """Independent readings as one row for each variable and a mask, or None."""
        rows, noise = self.rows, self.noise
        if rows is None or self.variances is None:
            return None
        if rows.index is None:
            return self
        if isinstance(noise, Diagonal):
            values = noise.values if noise.uniform else rows.spread(noise.values)
            noise = Diagonal(values, rows.size, True)
        whole = Picker(Rows(rows.size), self.design.dtype)
        data = rows.spread(self.residual), rows.spread(self.size)
        return Evidence(whole, *data, noise, rows.mask())

    def after(self, shift: Vector) -> "Evidence":
        """The same evidence for a prior whose mean has moved by `shift`."""
        explained = self.mask.take(times(self.design, shift))
        residual, size = self.residual - explained, self.size + jnp.abs(explained)
        return self.replace(residual=residual, size=size)

    def log_density(self, factor: Factor) -> Scalar:
        """The density of the residual, given the factor of its masked covariance."""
        distance = factor.inv_quad(self.residual[:, None])[0]
        return -0.5 * (distance + factor.log_volume() + self.count * LOG_2PI)

    def verify_fit(
        self,
        factor: Factor,
        weights: Readings,
        magnitude: Readings,
        misfit: Readings | None = None,
    ) -> Guard:
        """Refuse data that only the jitter of a singular covariance could explain."""
        jitter = factor.added_jitter()
        if jitter is None or effort.assumes(jitter == 0):
            return 1.0
        noise = 0 * jitter if self.noise is None else self.noise.diagonal()
        jitter, noise, weights, magnitude, residual, size = lax.stop_gradient(
            (jitter, noise, weights, magnitude, self.residual, self.size)
        )
        misfit = jitter * weights if misfit is None else lax.stop_gradient(misfit)
        bare = self.seen & (noise < jitter)
        level = jnp.max(bare * jitter / positive_or_one(magnitude), initial=0)
        level = jnp.maximum(level, 8 * epsilon(jitter.dtype))
        fits = is_consistent(bare * misfit, residual, size, magnitude, level)
        fits |= jnp.any(jnp.isnan(weights))  # That has been refused for its own cause.
        lost = jnp.any(bare & (noise > 0))
        return require(fits | lost, CONTRADICTION) * require(fits, NOISE_LOST)


class Normalised(NamedTuple):
    """Evidence that says the same of x in fewer rows."""

    evidence: Evidence
    log_remainder: Callable[[], Scalar | float] | None = None
    """The log density of the original data less that of these, if they differ."""

    def then(self, update: Callable[[Evidence], Update]) -> Update:
        inner, remainder = update(self.evidence), self.log_remainder
        if remainder is None:
            return inner
        return inner._replace(
            log_evidence=lambda: inner.log_evidence() + remainder(), weights=None
        )


def pooled(evidence: Evidence) -> Normalised:
    """Merge independent readings of a variable into its best one, and drop the others.

    The best reading has noise r and the others have weights w, so that the pooled noise
    is `r / (1 + r Σw)`. Nothing divides by r, which may be zero.
    """
    rows, noise = evidence.rows, evidence.variances
    if rows is None or rows.unique or noise is None:
        return Normalised(evidence)
    m, listed, seen = len(rows), rows.listed(), evidence.seen

    def least(values: Array, start: Array | float) -> Array:
        slots = jnp.full(rows.size, start, values.dtype)
        return listed.take(slots.at[rows.index].min(jnp.where(seen, values, start)))

    def total(values: Readings) -> Readings:
        return listed.take(rows.spread(values))

    lowest = noise == least(lax.stop_gradient(noise), jnp.inf)
    best = seen & (jnp.arange(m) == least(jnp.where(lowest, jnp.arange(m), m), m))
    noisy = seen & ~best & (noise > 0)
    safe = jnp.where(noisy, noise, 1)
    miss = evidence.residual - total(best * evidence.residual)
    growth = 1 + best * noise * total(noisy / safe)
    variance, pull = noise / growth, best * total(noisy * miss / safe)

    repeats = seen & ~best & ~noisy
    agree = jnp.abs(miss) <= agreement(evidence.size)
    value = best * (evidence.residual + variance * pull)
    merged = evidence.replace(
        residual=value * require(agree | ~repeats, CONTRADICTION),
        noise=evidence.noise and Diagonal(jnp.where(best, variance, 1), None, True),
        mask=Rows(m, None, best),
        distinct=True,
    )

    def log_remainder() -> Scalar:
        others = noisy * (miss**2 / safe + jnp.log(safe) + LOG_2PI)
        terms = others - variance * pull**2 + jnp.log(growth)
        return -0.5 * require(~repeats, SINGULAR) * jnp.sum(terms)

    return Normalised((m > rows.size and merged.by_variable()) or merged, log_remainder)
