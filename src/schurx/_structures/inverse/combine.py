"""The rules that stay in precision form: added noise, evidence and divergences."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._core import rules
from ..._core.algebra import Sum, add, congruence, guarded
from ..._core.evidence import LOG_2PI, Evidence, Pooled, Update
from ..._core.factor import CONTRADICTION, Columns, Factor, Need, Scalar, Vector
from ..._core.operator import Operator
from ..._core.refusal import require
from ..._core.restriction import Masked, masked
from ..._core.selection import Mask, Selection
from ..._numerics.roundoff import epsilon, positive_or_one, probe
from ..dense import Dense
from ..diagonal import Diagonal, pooled
from .operator import PINNED, Inverse, invert

UNRESOLVED = (
    "The data fix some directions so much more tightly than others that rounding "
    "loses the rest. Use float64, drop collinear columns of `H`, narrow the prior, or "
    "make nearly exact rows exact."
)
NEEDS_NOISE = (
    "This update needs positive definite noise. For exact data pass `noise=None`, or "
    "variances whose zeros are concrete."
)


class NoisyInverse(Sum):
    """`Q⁻¹ + diag(noise)`, factorised through `Q + diag(noise)⁻¹`."""

    def masked(self, mask: Mask) -> Operator:
        return _MaskedNoisyInverse(self, mask, 1.0)

    def submatrix(self, rows: Selection, columns: Selection) -> None:
        return None

    def factor(self, need: Need) -> Factor:
        return _NoisyFactor.of(self, None)

    def plan(self) -> str:
        return f"factorises the precision plus the inverse noise; {self.left.plan()}"


class _MaskedNoisyInverse(Masked):
    def factor(self, need: Need) -> Factor:
        assert isinstance(self.parent, NoisyInverse)
        return _NoisyFactor.of(self.parent, self.mask)

    def plan(self) -> str:
        return self.parent.plan()


class _NoisyFactor(Factor):
    precision: Operator
    updated: Factor
    weight: Float[Array, "n 1"]
    """The inverse noise, and zero where masked."""

    @classmethod
    def of(cls, total: NoisyInverse, mask: Mask | None) -> "_NoisyFactor":
        precision, weight = invert(total.left), noise_weight(total.right, mask)
        updated = add(precision, weight).factor(Need.DEFINITE)
        return cls(precision, updated, weight.diagonal()[:, None])

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.precision.in_structure()

    def solve(self, rhs: Columns) -> Columns:
        # W (Q + W)⁻¹ Q equals W − W (Q + W)⁻¹ W, and subtracts nothing.
        hidden = self.weight == 0
        kept = self.updated.solve(self.precision.matmul(~hidden * rhs))
        return self.weight * kept + hidden * rhs

    def logdet(self) -> Scalar:
        prior = self.precision.factor(Need.DEFINITE).logdet()
        return (
            self.updated.logdet() - prior - jnp.log(positive_or_one(self.weight)).sum()
        )

    def inverse_diagonal(self) -> Vector:
        weight = self.weight[:, 0]
        return weight * (1 - weight * self.updated.inverse_diagonal()) + (weight == 0)


@rules.sums.register(Inverse, Diagonal)
def _add_noise(cov: Inverse, noise: Diagonal) -> Operator | None:
    if isinstance(cov.precision, Diagonal) and cov.free is None:
        return add(Diagonal(1 / cov.precision.values, cov.shape[0]), noise)
    if isinstance(cov.precision, Dense) or cov.free is not None:
        return None
    return NoisyInverse(cov, noise)


def noise_weight(noise: Operator, mask: Mask | None) -> Operator:
    """The inverse of the noise on the rows that were seen, and zero elsewhere."""
    if isinstance(noise, Diagonal):
        values = noise.values if mask is None else jnp.where(mask.keep, noise.values, 1)
        weight = require(values > 0, NEEDS_NOISE) / values
        return Diagonal(
            weight if mask is None else mask.keep * weight, noise.size, True
        )
    inverse = invert(masked(noise, mask)).promised()
    return inverse if mask is None else Masked(inverse, mask, 0.0)


def verify_resolved(
    information: Vector, posterior: Callable[[Columns], Columns]
) -> Scalar:
    """Refuse if the round-off in `Hᵀ R⁻¹ H` rivals the prior where the data are silent.

    One power step sizes the posterior covariance against that matrix's diagonal.
    """
    dtype, unit = information.dtype, jnp.sqrt(lax.stop_gradient(information))[:, None]
    start = probe(len(information), dtype)
    iterate = lax.stop_gradient(unit * posterior(unit * start))
    limit = 0.5 * epsilon(dtype) ** -0.75
    return require(jnp.sum(iterate**2) <= limit * jnp.sum(iterate * start), UNRESOLVED)


def precision_log_evidence(
    prior: Inverse, updated: Factor, shift: Vector, data_terms: Scalar
) -> Scalar:
    """`data_terms` is −2 log p(y | x) at the posterior mean."""
    energy = jnp.sum(shift * prior.precision.matmul(shift[:, None])[:, 0])
    volume = updated.logdet() - prior.precision.factor(Need.DEFINITE).logdet()
    return -0.5 * (data_terms + energy + volume)


@rules.updates.register(Inverse, priority=20)
def _update(prior: Inverse, evidence: Evidence) -> Update | None:
    noise, picked = evidence.noise, evidence.selection
    everywhere = picked is not None and picked.index is None and evidence.mask is None
    # Equal noise on every variable keeps structures that a mask would break.
    uniform = everywhere and isinstance(noise, Diagonal) and noise.uniform
    readings = None if uniform else pooled(evidence)
    if readings is not None:
        return _update_variables(prior, readings)
    return (
        _constrain(prior, evidence)
        if noise is None
        else _add_precision(prior, evidence)
    )


def _add_precision(prior: Inverse, evidence: Evidence) -> Update:
    """The posterior precision is `Q + Hᵀ R⁻¹ H`."""
    assert evidence.noise is not None
    design, noise, residual = (
        evidence.design,
        evidence.noise,
        evidence.residual[:, None],
    )
    weight, pullback = noise_weight(noise, evidence.mask), design.transpose()
    information = congruence(pullback, weight)
    precision = add(prior.precision, information)
    precision = masked(precision, None if prior.free is None else Mask(prior.free))
    factor = precision.factor(Need.DEFINITE)

    def step(force: Columns) -> Columns:
        return factor.solve(prior.unpinned(force))

    shift = step(pullback.matmul(weight.matmul(residual)))
    valid: Scalar | float = 1.0
    if isinstance(design, Dense):
        valid = verify_resolved(information.diagonal(), step)
        # The normal equations square the condition number; this wins the digits back.
        miss = weight.matmul(residual - design.matmul(shift))
        shift += step(pullback.matmul(miss) - prior.precision.matmul(shift))

    def log_evidence() -> Scalar:
        miss = residual - design.matmul(shift)
        spread = masked(noise, evidence.mask).factor(Need.DEFINITE).logdet()
        terms = jnp.sum(miss * weight.matmul(miss)) + spread + evidence.count * LOG_2PI
        return valid * precision_log_evidence(prior, factor, shift[:, 0], terms)

    return Update(
        lambda: (
            valid * shift[:, 0],
            guarded(Inverse(precision, prior.free, True), valid),
        ),
        log_evidence,
    )


def _update_variables(prior: Inverse, readings: Pooled) -> Update:
    """Noisy readings add to the diagonal, and exact ones pin their variables."""
    data, variance = readings.evidence, readings.variance
    value, exact = data.residual, data.seen & (variance == 0)
    noisy = data.seen & ~exact
    safe = jnp.where(noisy, variance, 1)
    weight = noisy / safe
    was_free = jnp.ones_like(exact) if prior.free is None else prior.free
    free, pinned = was_free & ~exact, was_free & exact
    precision = masked(add(prior.precision, Diagonal(weight)), Mask(free))
    factor = precision.factor(Need.DEFINITE)
    pins = pinned * value
    force = weight * value - prior.precision.matmul(pins[:, None])[:, 0]
    shift = pins + factor.solve((free * force)[:, None])[:, 0]

    def posterior() -> tuple[Vector, Operator]:
        agrees = jnp.abs(value) <= 64 * epsilon(value.dtype) * data.size
        valid = require(agrees | was_free | ~exact, CONTRADICTION)
        return valid * shift, Inverse(precision, free, True)

    def log_evidence() -> Scalar:
        misfit = jnp.sum(weight * (value - shift) ** 2 + jnp.log(safe))
        density = precision_log_evidence(
            prior, factor, shift, misfit + data.count * LOG_2PI
        )
        return require(was_free | ~exact, PINNED) * density + readings.log_remainder()

    return Update(posterior, log_evidence)


def stiffened(prior: Inverse, evidence: Evidence) -> tuple[Vector, Operator]:
    """The shift and covariance with springs along exact constraints `H x = y`.

    Springs change nothing on the constraints, and may be what makes a precision proper.
    """
    stiffness = lax.stop_gradient(prior.precision.magnitude())
    stiffness = jnp.where(stiffness > 0, stiffness, 1)
    softness = congruence(evidence.design, Diagonal(1 / stiffness)).diagonal()
    springs = Diagonal(positive_or_one(lax.stop_gradient(softness)))
    return _add_precision(prior, evidence.replace(noise=springs)).posterior()


def _constrain(prior: Inverse, evidence: Evidence) -> Update | None:
    """Exact constraints on a dense precision."""
    if not isinstance(prior.precision, Dense):
        return None

    def dense_cov(cov: Operator) -> Operator:
        return Dense(cov.as_matrix()).promised()

    def posterior() -> tuple[Vector, Operator]:
        first, cov = stiffened(prior, evidence)
        second, cov = rules.updates(dense_cov(cov), evidence.after(first)).posterior()
        return first + second, cov

    return Update(
        posterior, lambda: rules.updates(dense_cov(prior), evidence).log_evidence()
    )


@rules.divergences.register(Inverse, Inverse, priority=20)
def _divergence(p: Inverse, q: Inverse) -> Scalar:
    return rules.divergences(q.inverse(), p.inverse())


@rules.solve_traces.register(Inverse, Inverse, priority=10)
def _solve_trace(a: Inverse, b: Inverse) -> Scalar:
    return rules.solve_traces(b.inverse(), a.inverse())
