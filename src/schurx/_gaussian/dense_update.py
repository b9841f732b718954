"""The update of a prior that is small or dense, which is the Kalman step."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core import rules
from .._core.dense_factor import CholeskyFactor
from .._core.evidence import LOG_2PI, Evidence, Update
from .._core.factor import (
    CONTRADICTION,
    NOT_DEFINITE,
    NOT_SEMIDEFINITE,
    Need,
    Scalar,
    Vector,
)
from .._core.operator import Operator
from .._core.refusal import require
from .._core.restriction import masked
from .._numerics import cholesky, dense, roundoff
from .._numerics.batching import rarely
from .._numerics.cholesky import Square
from .._numerics.dense import SMALL, matmul
from .._structures.dense import Dense
from .._structures.diagonal import Diagonal
from .._structures.posterior import TOO_VAGUE

Rows = Float[Array, " m"]


@rules.updates.register(Operator, priority=-50)
def _update(prior: Operator, evidence: Evidence) -> Update | None:
    m, n = evidence.design.shape
    if evidence.noise is None and evidence.selection is not None:
        return None
    stored = isinstance(prior, Dense), isinstance(evidence.design, Dense)
    # The dense posterior must cost no more than the inputs, or than very little.
    affordable = n <= 2 * SMALL or all(stored) or (any(stored) and m >= n)
    if not (affordable or (stored[0] and n <= 256)) or m * n == 0:
        return None
    noise = evidence.noise or Diagonal(jnp.zeros((), prior.dtype), m)
    arrays = (
        prior.densified(),
        prior.terms if isinstance(prior, Dense) else prior.magnitude(),
        evidence.design.densified(),
        masked(noise, evidence.mask).densified(),
        evidence.residual,
        evidence.size,
        evidence.seen,
    )

    def posterior() -> tuple[Vector, Operator]:
        shift, cov, terms = _step(*arrays, density=False)
        return shift, Dense(cov, terms, True)

    return Update(posterior, lambda: _step(*arrays, density=True))


def _step(
    prior: Square,
    terms: Vector | None,
    design: Float[Array, "m n"],
    noise: Float[Array, "m m"],
    residual: Rows,
    size: Rows,
    seen: Bool[Array, " m"],
    *,
    density: bool,
) -> Any:
    """The shift, the covariance and its magnitude; or the log density of the data."""
    magnitude = lax.stop_gradient(Dense(prior, terms).magnitude())
    valid = _verify(prior, magnitude) * _verify(noise, Dense(noise).magnitude())
    prior, noise = map(cholesky.with_symmetric_tangent, (prior, noise))
    design = jnp.where(seen[:, None], design, 0)
    cross = matmul(design, prior)
    innovation = matmul(cross, design.T) + noise
    own = lax.stop_gradient(dense.diagonal(noise))
    spread = lax.stop_gradient(jnp.sum(design**2 * magnitude, axis=1) + own)
    frozen = dense.cholesky(lax.stop_gradient(innovation))
    constant = jnp.sum(seen, dtype=prior.dtype) * LOG_2PI

    def quick() -> tuple[Vector, Square, Vector] | Scalar:
        lower = cholesky.factor(innovation, frozen)
        white = dense.solve_lower(lower, residual[:, None])
        if density:
            return _log_density(white, lower, constant)
        gain = dense.solve_lower(lower, cross).T
        cov = dense.symmetrize(prior - matmul(gain, gain.T))
        return matmul(gain, white)[:, 0], cov, magnitude

    def careful() -> tuple[Vector, Square, Vector] | Scalar:
        """Orthogonalise roots, so that noise is never added to a far wider prior."""
        eps = roundoff.epsilon(prior.dtype)
        # Exact rows may repeat each other: this much noise keeps them independent.
        ridge = jnp.where(own > 0, 0, eps**1.5 * roundoff.positive_or_one(spread))
        prior_root = CholeskyFactor.of(prior, magnitude, Need.SEMIDEFINITE)
        noise_root = CholeskyFactor.of(
            dense.add_diagonal(noise, ridge), own + ridge, Need.SEMIDEFINITE
        )
        root = prior_root.lower * jnp.any(magnitude > 0)
        data_root = jnp.concatenate([matmul(design, root), noise_root.lower], axis=1)
        basis, upper = dense.orthonormalize(data_root.T)
        white = dense.solve_lower(upper.T, residual[:, None])
        pivots = lax.stop_gradient(dense.diagonal(upper)) ** 2
        sound = require((pivots > (100 * eps) ** 2 * spread) | (own <= 0), TOO_VAGUE)
        if density:
            added = jnp.sum(design**2 * prior_root.jitter, axis=1) + noise_root.jitter
            sound *= require(pivots > 1e3 * (added + ridge), NOT_DEFINITE)
            return sound * _log_density(white, upper, constant)

        weights = dense.solve_lower(upper.T, white, transpose=True)
        pulled = prior_root.jitter[:, None] * matmul(design.T, weights)
        misfit = matmul(design, pulled)[:, 0] * jnp.any(magnitude > 0)
        misfit += (ridge + noise_root.jitter) * weights[:, 0]
        fits = roundoff.is_consistent(misfit, residual, size, spread, 8 * eps)
        sound *= require(fits, CONTRADICTION) * prior_root.valid * noise_root.valid
        left = jnp.pad(root, ((0, 0), (0, len(noise))))
        shift = matmul(matmul(left, basis), white)[:, 0]
        # One projection leaves round-off of the prior's size; a second clears it.
        for _ in range(2):
            left -= matmul(matmul(left, basis), basis.T)
        from_ridge = lax.stop_gradient(left[:, len(prior) :] * (own <= 0))
        cov = dense.symmetrize(matmul(left, left.T) - matmul(from_ridge, from_ridge.T))
        floor = jnp.where(jnp.any(own <= 0), eps**0.5 * magnitude / 16, 0)
        return (
            sound * shift,
            sound * cov,
            lax.stop_gradient(dense.diagonal(cov) + floor),
        )

    swamped = jnp.any(own <= roundoff.epsilon(prior.dtype) ** 0.5 * spread)
    result = rarely(swamped | ~cholesky.is_definite(frozen, spread), careful, quick)
    if isinstance(result, tuple):
        return valid * result[0], valid * result[1], result[2]
    return valid * result


def _verify(cov: Square, magnitude: Vector) -> Scalar:
    symmetric = Dense(cov, magnitude).verify_symmetric()
    return symmetric * require(
        cholesky.is_semidefinite(cov, magnitude), NOT_SEMIDEFINITE
    )


def _log_density(white: Array, triangle: Square, constant: Scalar) -> Scalar:
    volume = jnp.sum(jnp.log(jnp.abs(dense.diagonal(triangle))))
    return -0.5 * (jnp.sum(white**2) + constant) - volume
