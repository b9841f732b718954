"""Sums of Kronecker products that one basis per axis makes diagonal.

A *term* holds one factor per axis of a grid: a matrix, or a scalar that stands for
that multiple of the identity. `M` below is the sum of the terms' Kronecker products,
and right-hand sides have shape `(*grid, k)`.

Eigenvector derivatives blow up at repeated eigenvalues, which every smooth kernel
has. So the basis is frozen, and each function here takes its derivatives from the
live terms.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._numerics import dense, lapack
from ..._numerics.loops import total
from ..._numerics.promotion import custom_jvp
from ..._numerics.roundoff import (
    arithmetic_epsilon,
    epsilon,
    full_precision,
    positive_or_one,
    precise_matmul,
)

Term = tuple[Array, ...]
Terms = tuple[Term, ...]


class Eigenbasis(NamedTuple):
    """`V = ⊗ vectors` with `Vᵀ M V` diagonal.

    `values[t][j]` is the diagonal of term `t`'s factor on axis `j` in that basis, and
    `log_volume` is `log det (V Vᵀ)⁻¹`.
    """

    vectors: Term
    values: Terms
    log_volume: Float[Array, ""]

    @property
    def spectrum(self) -> Float[Array, "*grid"]:
        """The diagonal of `Vᵀ M V`."""
        return total(map(outer, self.values))

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(values.shape[-1] for values in self.values[0])


def outer(vectors: Iterable[Array]) -> Float[Array, "*grid"]:
    return functools.reduce(lambda left, right: left[..., None] * right, vectors)


def product(A: Array, B: Array) -> Array:
    """`A B`, where either may be a scalar."""
    if A.ndim == 0 or B.ndim == 0:
        return A * B
    return precise_matmul(A, B)


def transposed(term: Term) -> Term:
    return tuple(factor.T for factor in term)


def apply(term: Term, X: Float[Array, "*grid k"]) -> Float[Array, "*out k"]:
    """`(⊗ term) X`, one axis at a time."""
    for axis, factor in enumerate(term):
        if factor.ndim == 0:
            X = factor * X
            continue
        before, (side, *after) = X.shape[:axis], X.shape[axis:]
        # At either end of the grid this is a plain product, with no transposed copy.
        if math.prod(before) == 1:
            X = product(factor, X.reshape(side, math.prod(after)))
        elif math.prod(after) == 1:
            X = product(X.reshape(-1, side), factor.T)
        else:
            lines = X.reshape(math.prod(before), side, math.prod(after))
            X = jnp.einsum("ij,ajb->aib", factor, lines, precision=full_precision())
        X = X.reshape(*before, len(factor), *after)
    return X


def matmul(terms: Terms, X: Float[Array, "*grid k"]) -> Float[Array, "*grid k"]:
    """`M X`."""
    return total(apply(term, X) for term in terms)


def _rounding_scale(F: Array, V: Array) -> Array:
    """For each eigenvector, the size of the entries whose rounding moves its value."""
    return jnp.sum(V**2 * jnp.abs(jnp.diagonal(F))[:, None], axis=0)


def _without_round_off(F: Array, V: Array, values: Array) -> Array:
    """Zero the eigenvalues that rounding could have made of zero."""
    own, size = _rounding_scale(F, V), len(values)
    solver = jnp.minimum(jnp.max(jnp.abs(values)), _SPREAD * size * own)
    unit = jnp.maximum(epsilon(F.dtype) * own, arithmetic_epsilon(F.dtype) * solver)
    return jnp.where(
        (values >= -4 * size**0.5 * unit) & (values <= 4 * unit), 0, values
    )


# An eigensolver errs by a rounding of the largest value. Up to this many times the
# size of a side, that is as good as one rounding of each entry.
_SPREAD = 64


def _with_small_values_resolved(
    F: Array, V: Array, values: Array
) -> tuple[Array, Array]:
    """In mixed units, diagonalise the small values again, on their own scale."""
    size = len(values)

    def cluster(state: tuple) -> tuple[Array, Array]:
        _, values, unsettled = state
        top = jnp.max(unsettled * jnp.abs(values))
        small = jnp.abs(values) < arithmetic_epsilon(F.dtype) ** 0.25 * top
        return unsettled & small, top

    def is_coarse(state: tuple) -> Array:
        small, top = cluster(state)
        own = _rounding_scale(F, state[0])
        return jnp.any(small & (own > 0) & (top > _SPREAD * size * own))

    def again(state: tuple) -> tuple:
        V, small = state[0], cluster(state)[0]
        block = small[:, None] * small * product(V.T, product(F, V))
        # The settled vectors get distinct larger values, which keeps them as they are.
        above = (
            2
            * positive_or_one(jnp.linalg.norm(block))
            * jnp.linspace(1, 2, size, dtype=F.dtype)
        )
        V = product(V, lapack.eigh(dense.add_diagonal(block, ~small * above))[1])
        return V, jnp.sum(V * product(F, V), 0), jnp.arange(size) < jnp.sum(small)

    return lax.while_loop(is_coarse, again, (V, values, jnp.ones(size, bool)))[:2]


def _diagonalise_pair(A: Array, B: Array) -> tuple[Array, list[Array], Array]:
    # Whitening by the sum lets either matrix be singular, or be the negative of one.
    a, b = (
        jnp.where(jnp.trace(F) < 0, -1, 1) * positive_or_one(jnp.max(jnp.abs(F)))
        for F in (A, B)
    )
    L = dense.cholesky(A / a + B / b)
    _, rotation = lapack.eigh(dense.solve_lower(L, dense.solve_lower(L, A / a).T))
    V = dense.solve_lower(L, rotation, transpose=True)
    for F in (A, B):
        V, _ = _with_small_values_resolved(F, V, jnp.sum(V * product(F, V), 0))
    values = [_without_round_off(F, V, jnp.sum(V * product(F, V), 0)) for F in (A, B)]
    return V, values, 2 * jnp.mean(jnp.log(jnp.diagonal(L)))


def _diagonalise_axis(factors: Term, size: int) -> tuple[Array, Term, Array]:
    matrices = [factor for factor in factors if factor.ndim]
    mean_log_volume = jnp.zeros((), factors[0].dtype)
    if not matrices:
        V, values = jnp.ones_like(mean_log_volume), []
    elif len(matrices) == 1:
        V, found = _with_small_values_resolved(*matrices, *lapack.eigh(*matrices)[::-1])
        values = [_without_round_off(matrices[0], V, found)]
    else:
        assert len(factors) == 2, "A pair's basis leaves no third factor diagonal."
        V, values, mean_log_volume = _diagonalise_pair(*matrices)
    diagonals = tuple(values.pop(0) if F.ndim else jnp.full(size, F) for F in factors)
    return V, diagonals, mean_log_volume


def diagonalise(terms: Terms, grid: Sequence[int]) -> Eigenbasis:
    """The frozen basis of terms with one matrix per axis, or of any two terms."""
    by_axis = zip(*lax.stop_gradient(terms), strict=True)
    axes = []
    turn: Array | float = 0.0
    for factors, size in zip(by_axis, grid, strict=True):
        # Each axis waits for the last: LAPACK calls that share cores slow each other.
        axes.append(_diagonalise_axis(tuple(F + turn for F in factors), size))
        turn = 0 * jnp.ravel(axes[-1][0])[0]
    vectors, values, logs = zip(*axes, strict=True)
    by_term = tuple(zip(*values, strict=True))
    return Eigenbasis(vectors, by_term, math.prod(grid) * total(logs))


def solve(
    terms: Terms, basis: Eigenbasis, B: Float[Array, "*grid k"]
) -> Float[Array, "*grid k"]:
    """`M⁻¹ B`, with implicit derivatives of any order."""
    spectrum = basis.spectrum[..., None]

    def in_basis(_: object, B: Array) -> Array:
        return apply(basis.vectors, apply(transposed(basis.vectors), B) / spectrum)

    multiply = functools.partial(matmul, terms)
    return lax.custom_linear_solve(multiply, B, in_basis, symmetric=True)


def _sum_over_grid(X: Float[Array, "*grid k"]) -> Float[Array, " k"]:
    return jnp.sum(X, tuple(range(X.ndim - 1)))


@custom_jvp
def inv_quad(
    terms: Terms, basis: Eigenbasis, B: Float[Array, "*grid k"]
) -> Float[Array, " k"]:
    """`bᵀ M⁻¹ b` for each column. With its gradient it costs one solve, not two."""
    coefficients = apply(transposed(basis.vectors), B)
    return _sum_over_grid(coefficients**2 / basis.spectrum[..., None])


@inv_quad.defjvp
def _inv_quad_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (terms, basis, B), (d_terms, _, dB) = primals, tangents
    X = solve(terms, basis, B)
    _, dMX = jax.jvp(lambda terms: matmul(terms, X), (terms,), (d_terms,))
    return _sum_over_grid(X * B), _sum_over_grid(X * (2 * dB - dMX))


def rotated(term: Term, basis: Eigenbasis) -> Term:
    """Each factor as `Vᵀ F V`. Scalars only meet orthogonal bases."""
    return tuple(
        product(V.T, product(F, V)) if F.ndim else F
        for F, V in zip(term, basis.vectors, strict=True)
    )


def hadamard(F: Array, G: Array) -> Array:
    """`F ∘ Gᵀ`, where either may be a multiple of the identity."""
    return F * G.T if F.ndim == G.ndim else jnp.diag(jnp.diagonal(F * G))
