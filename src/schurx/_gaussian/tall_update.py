"""Updates with far more rows than variables, which never form rows × rows."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._core import rules
from .._core.algebra import congruence, guarded
from .._core.dense_factor import LUFactor
from .._core.evidence import LOG_2PI, Evidence, Update
from .._core.factor import (
    CONTRADICTION,
    NOT_SEMIDEFINITE,
    Need,
    Scalar,
    Vector,
)
from .._core.operator import Operator
from .._core.refusal import require
from .._core.restriction import masked
from .._core.selection import Mask, Selection
from .._numerics import cholesky, dense, roundoff
from .._numerics.dense import matmul
from .._structures.dense import Dense
from .._structures.diagonal import Diagonal
from .._structures.inverse import Inverse
from .._structures.inverse.combine import noise_weight, verify_resolved
from .._structures.posterior import update_by_mask


def _is_tall(evidence: Evidence) -> bool:
    rows, n = evidence.design.shape
    return rows > max(2 * n, 64) and (isinstance(evidence.design, Dense) or n <= 2048)


@rules.updates.register(Operator, priority=-20)
def _pool_repeats(prior: Operator, evidence: Evidence) -> Update | None:
    rows, n = evidence.design.shape
    return update_by_mask(prior, evidence) if rows > n else None


@rules.updates.register(Operator, priority=-30)
def _in_weight_space(prior: Operator, evidence: Evidence) -> Update | None:
    """With Λ = Hᵀ R⁻¹ H the posterior is (I + KΛ)⁻¹ K: K and Λ may be singular."""
    if evidence.noise is None or not _is_tall(evidence):
        return None
    design, noise, residual = (
        evidence.design,
        evidence.noise,
        evidence.residual[:, None],
    )
    weight, pullback = noise_weight(noise, evidence.mask), design.transpose()
    information = congruence(pullback, weight).densified()
    cov = cholesky.with_symmetric_tangent(prior.densified())
    valid = Dense(cov).verify_symmetric()
    valid *= require(cholesky.is_semidefinite(cov, prior.magnitude()), NOT_SEMIDEFINITE)
    one = jnp.ones((), cov.dtype)
    factor = LUFactor.of(dense.add_diagonal(matmul(cov, information), one))
    updated = dense.symmetrize(factor.solve(cov))
    valid *= verify_resolved(dense.diagonal(information), lambda x: matmul(updated, x))

    force = pullback.matmul(weight.matmul(residual))
    shift = matmul(updated, force)
    # The normal equations square the condition number; this wins the digits back.
    pull = pullback.matmul(weight.matmul(residual - design.matmul(shift)))
    shift += matmul(updated, pull) - factor.solve(shift)

    def log_evidence() -> Scalar:
        miss = residual - design.matmul(shift)
        energy = jnp.sum(shift * _transposed_solve(factor, force))
        spread = masked(noise, evidence.mask).factor(Need.DEFINITE).logdet()
        misfit = jnp.sum(miss * weight.matmul(miss)) + evidence.count * LOG_2PI
        return -0.5 * valid * (misfit + energy + spread + factor.logdet())

    return Update(
        lambda: (valid * shift[:, 0], Dense(valid * updated, None, True)), log_evidence
    )


def _transposed_solve(factor: LUFactor, rhs: Array) -> Array:
    return jax.linear_transpose(factor.solve, rhs)(rhs)[0]


@rules.updates.register(Operator, priority=25)
def _compress_constraints(prior: Operator, evidence: Evidence) -> Update | None:
    """Many exact rows say no more than n combinations of them do."""
    if evidence.noise is not None or evidence.selection is not None:
        return None
    if not _is_tall(evidence):
        return None
    design = evidence.seen[:, None] * evidence.design.densified()
    fixed = lax.stop_gradient(design)
    fixed /= roundoff.positive_or_one(jnp.linalg.norm(fixed, axis=0))
    directions, strength, _ = jnp.linalg.svd(fixed, full_matrices=False)
    independent = strength > 64 * roundoff.epsilon(design.dtype) * strength[0]
    mix = independent[:, None] * directions.T
    compressed = Evidence(
        Dense(matmul(mix, design)),
        matmul(mix, evidence.residual[:, None])[:, 0],
        matmul(jnp.abs(mix), evidence.size[:, None])[:, 0],
        None,
        Mask(independent),
    )

    def posterior() -> tuple[Vector, Operator]:
        shift, cov = rules.updates(prior, compressed).posterior()
        left = evidence.after(shift)
        bound = roundoff.leeway(shift.dtype) * jnp.max(left.size)
        valid = require(jnp.abs(left.residual) <= bound, CONTRADICTION)
        return valid * shift, guarded(cov, valid)

    def log_evidence() -> Scalar:
        raise ValueError(
            "`log_evidence` with more exact rows than variables has no density. "
            "Give the data `noise`."
        )

    return Update(posterior, log_evidence)


@rules.updates.register(Operator, priority=30)
def _exact_rows_last(prior: Operator, evidence: Evidence) -> Update | None:
    """Weights of 1/noise cannot take a zero, so those rows get a second update."""
    rows, noise = evidence.exact_rows, evidence.noise
    weighted = isinstance(prior, Inverse) or _is_tall(evidence)
    if rows is None or noise is None or evidence.selection is not None or not weighted:
        return None
    m, n = evidence.design.shape
    picked, variances = Selection(rows, m), noise.diagonal()
    exact = Evidence(
        Dense(evidence.design.block(picked, Selection(None, n))),
        picked.take(evidence.residual),
        picked.take(evidence.size),
        None,
        evidence.mask and Mask(picked.take(evidence.seen)),
    )
    # Any noise will do for rows that are then made exact, and it may anchor the prior.
    least = lax.stop_gradient(jnp.min(jnp.where(variances > 0, variances, jnp.inf)))
    softened = Diagonal(jnp.where(variances == 0, least, variances), None, True)
    noisy = evidence.replace(noise=softened, exact_rows=None)

    def then_exact(first: Update) -> tuple[Vector, Update]:
        shift, cov = first.posterior()
        return shift, rules.updates(cov, exact.after(shift))

    def posterior() -> tuple[Vector, Operator]:
        shift, second = then_exact(rules.updates(prior, noisy))
        more, cov = second.posterior()
        return shift + more, cov

    def log_evidence() -> Scalar:
        seen = evidence.seen & (variances > 0)
        only = noisy.replace(mask=Mask(seen), residual=seen * noisy.residual)
        first = rules.updates(prior, only)
        return first.log_evidence() + then_exact(first)[1].log_evidence()

    return Update(posterior, log_evidence)
