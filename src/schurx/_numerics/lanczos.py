"""Logarithms and square roots of a matrix that is known only by its products.

Both functions are integrals of the resolvent `(B + t I)⁻¹` over `t > 0`, and one
Lanczos recurrence serves every shift `t` at once. So no basis is stored, a breakdown
(`B = I`, say) is simply convergence, and each shift's residual bounds the error.
The quadratures assume a whitened `B`, with eigenvalues around 1.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .cg import Matmul, column_dot
from .roundoff import positive_or_one


def _root_quadrature() -> tuple[np.ndarray, np.ndarray]:
    """`1 / √λ = Σ w / (λ + t)`, to eight digits for `λ` between 1e-8 and 1e8.

    Zolotarev's nodes: on so wide a range his elliptic functions are hyperbolic ones,
    and the upper half of the nodes mirrors the lower.
    """
    half, lowest_root = 22, 1e-4
    spacing = np.log(4 / lowest_root**2) / (2 * half)
    u = spacing * (np.arange(half) + 0.5)
    shifts = (lowest_root * np.sinh(u)) ** 2
    weights = 2 / np.pi * spacing * lowest_root * np.cosh(u)
    return np.r_[shifts, 1 / shifts], np.r_[weights, weights / shifts]


ROOT_SHIFTS, ROOT_WEIGHTS = _root_quadrature()
_LOG_SPACING = 0.75
_LOG_SHIFTS = np.exp(np.arange(-36, 36, _LOG_SPACING))


class _Recurrence(NamedTuple):
    """Lanczos's `T = Vᵀ B V`, with `T + t I = L D Lᵀ` built as `T` grows."""

    step: Int[Array, ""]
    previous: Float[Array, "n k"]
    vector: Float[Array, "n k"]
    beta: Float[Array, " k"]
    pivot: Float[Array, "shifts k"]  # the newest entry of D
    residual: Float[Array, "shifts k"]  # signed length, for each shifted solve
    active: Bool[Array, " k"]
    definite: Bool[Array, " k"]


def _start(unit_vectors: Array, shifts: Array) -> _Recurrence:
    k = unit_vectors.shape[1]
    ones = jnp.ones((len(shifts), k), unit_vectors.dtype)
    true = jnp.ones(k, bool)
    zeros = jnp.zeros_like(unit_vectors)
    active = jnp.any(unit_vectors != 0, axis=0)
    return _Recurrence(
        jnp.array(0), zeros, unit_vectors, 0 * ones[0], ones, ones, active, true
    )


def _advance(matmul: Matmul, shifts: Array, state: _Recurrence) -> _Recurrence:
    w = matmul(state.vector) - state.beta * state.previous
    alpha = column_dot(state.vector, w)
    w -= alpha * state.vector
    beta = jnp.sqrt(column_dot(w, w))
    pivot = alpha + shifts[:, None] - state.beta**2 / state.pivot
    definite = state.definite & (~state.active | jnp.all(pivot > 0, axis=0))
    active = state.active & definite
    pivot = jnp.where(active, pivot, 1)
    return _Recurrence(
        step=state.step + 1,
        previous=state.vector,
        vector=jnp.where(active & (beta > 0), w / beta, 0),
        beta=beta,
        pivot=pivot,
        residual=jnp.where(active, -state.residual * beta / pivot, 0),
        active=active,
        definite=definite,
    )


def _normalise(z: Array) -> tuple[Array, Array]:
    length = jnp.sqrt(column_dot(z, z))
    return z / positive_or_one(length), length


def log_quadratic_forms(
    matmul: Matmul,
    z: Float[Array, "n k"],
    *,
    round_off: Float[Array, ""],
    tolerance: float,
    max_steps: int,
) -> tuple[Float[Array, " k"], Bool[Array, " k"]]:
    """`zᵀ log(B) z` for each column, to `tolerance |z|²`, and whether it got there.

    An eigenvalue below `round_off` counts as a failure.
    """
    weights = jnp.asarray(np.r_[0, _LOG_SPACING * _LOG_SHIFTS], z.dtype)
    # The first shift has no weight: its pivots only test for small eigenvalues.
    shifts = jnp.append(-round_off, jnp.asarray(_LOG_SHIFTS, z.dtype))
    unit_vectors, length = _normalise(z)

    def step(carry: tuple[_Recurrence, Array]) -> tuple[_Recurrence, Array]:
        old, total = carry
        new = _advance(matmul, shifts, old)
        # log λ = ∫ 1 / (1 + t) - 1 / (λ + t) dt. The first step's share is known
        # in closed form, and the later ones have one sign, so nothing cancels.
        first = jnp.log(new.pivot[1] - shifts[1])
        later = -jnp.sum(weights[:, None] * old.residual**2 / new.pivot, axis=0)
        total += jnp.where(new.active, jnp.where(old.step == 0, first, later), 0)
        error = _LOG_SPACING * jnp.sum(new.residual[1:] ** 2, axis=0)
        return new._replace(active=new.active & ~(error <= tolerance)), total

    end, total = lax.while_loop(
        lambda carry: jnp.any(carry[0].active) & (carry[0].step < max_steps),
        step,
        (_start(unit_vectors, shifts), jnp.zeros_like(length)),
    )
    return total * length**2, end.definite & ~end.active


def seems_definite(matmul: Matmul, start: Float[Array, "n 1"]) -> Bool[Array, ""]:
    """Whether a few products find no direction of negative curvature.

    They find any eigenvalue that lies well apart from the rest.
    """
    shift = jnp.zeros(1, start.dtype)

    def step(_: Array, state: _Recurrence) -> _Recurrence:
        new = _advance(matmul, shift, state)
        # Once the space is exhausted, the next vector is only round-off.
        return new._replace(active=new.active & (new.beta > 1e-4 * new.pivot[0]))

    return lax.fori_loop(0, 16, step, _start(_normalise(start)[0], shift)).definite[0]


def root_product(
    matmul: Matmul, z: Float[Array, "n k"], *, tolerance: float, max_steps: int
) -> tuple[Float[Array, "n k"], Bool[Array, " k"]]:
    """`B^(1/2) z` for semidefinite `B`, and which columns converged.

    `tolerance` bounds the error that is left in the covariance of the result, which
    unlike the error in the result itself falls quickly when `B` is singular.
    """
    shifts = jnp.asarray(ROOT_SHIFTS, z.dtype)
    weights = jnp.asarray(ROOT_WEIGHTS, z.dtype)[:, None]
    unit_vectors, length = _normalise(z)

    def step(carry: tuple[_Recurrence, Array, Array, Array]) -> tuple:
        old, directions, total, missed = carry
        new = _advance(matmul, shifts, old)
        directions = old.vector - (old.beta / old.pivot)[:, None] * directions
        gains = jnp.where(new.active, weights * old.residual / new.pivot, 0)
        total += jnp.sum(gains[:, None] * directions, axis=0)
        error = jnp.sum(weights * jnp.sqrt(shifts)[:, None] * abs(new.residual), 0)
        active = new.active & ~(error <= tolerance)
        latest = jnp.sum(weights * new.residual, axis=0) * new.vector
        missed = jnp.where(new.active, latest, missed)
        return new._replace(active=active), directions, total, missed

    directions = jnp.zeros((len(shifts), *z.shape), z.dtype)
    zeros = jnp.zeros_like(z)
    end, _, inverse_root, missed = lax.while_loop(
        lambda carry: jnp.any(carry[0].active) & (carry[0].step < max_steps),
        step,
        (_start(unit_vectors, shifts), directions, zeros, zeros),
    )
    # Adding back the residuals confines the error to the smallest eigenvalues.
    return (matmul(inverse_root) + missed) * length, end.definite & ~end.active
