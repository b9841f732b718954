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
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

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
        """The diagonal of `Vᵀ M V`, NaN where it is not positive."""
        spectrum = total(map(outer, self.values))
        return jnp.where(spectrum > 0, spectrum, jnp.nan)


def total(arrays: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, arrays)


def outer(vectors: Iterable[Array]) -> Float[Array, "*grid"]:
    return functools.reduce(lambda left, right: left[..., None] * right, vectors)


def product(A: Array, B: Array) -> Array:
    """`A B`, where either may be a scalar."""
    if A.ndim == 0 or B.ndim == 0:
        return A * B
    return jnp.matmul(A, B, precision="highest")


def transposed(term: Term) -> Term:
    return tuple(factor.T for factor in term)


def apply(term: Term, X: Float[Array, "*grid k"]) -> Float[Array, "*out k"]:
    """`(⊗ term) X`, one axis at a time."""
    for factor in term:
        # Each step consumes the first axis and appends its image, so that every
        # product is one plain matrix product with no transposed copy.
        if factor.ndim == 0:
            X = factor * jnp.moveaxis(X, 0, -1)
        else:
            X = jnp.tensordot(X, factor, (0, 1), precision="highest")
    return jnp.moveaxis(X, 0, -1)


def matmul(terms: Terms, X: Float[Array, "*grid k"]) -> Float[Array, "*grid k"]:
    """`M X`."""
    return total(apply(term, X) for term in terms)


def _without_round_off(values: Array) -> Array:
    """Zero the eigenvalues that only rounding made negative."""
    floor = values.size * jnp.finfo(values.dtype).eps * jnp.max(jnp.abs(values))
    return jnp.where(values < -floor, values, jnp.maximum(values, 0))


def _diagonalise_pair(A: Array, B: Array) -> tuple[Array, list[Array], Array]:
    # Whitening by the sum lets either matrix be singular.
    a, b = (jnp.where(jnp.any(F), jnp.linalg.norm(F), 1) for F in (A, B))
    L = jnp.linalg.cholesky(A / a + B / b)
    whiten = functools.partial(solve_triangular, L, lower=True)
    _, rotation = jnp.linalg.eigh(whiten(whiten(A / a).T))
    V = whiten(rotation, trans=1)
    values = [_without_round_off(jnp.sum(V * product(F, V), 0)) for F in (A, B)]
    return V, values, 2 * jnp.mean(jnp.log(jnp.diagonal(L)))


def _diagonalise_axis(factors: Term, size: int) -> tuple[Array, Term, Array]:
    matrices = [factor for factor in factors if factor.ndim]
    mean_log_volume = jnp.zeros((), factors[0].dtype)
    if not matrices:
        V, values = jnp.ones_like(mean_log_volume), []
    elif len(matrices) == 1:
        eigenvalues, V = jnp.linalg.eigh(matrices[0])
        values = [_without_round_off(eigenvalues)]
    elif len(factors) == 2:
        V, values, mean_log_volume = _diagonalise_pair(*matrices)
    else:
        raise ValueError("No basis makes three different matrices diagonal.")
    diagonals = tuple(values.pop(0) if F.ndim else jnp.full(size, F) for F in factors)
    return V, diagonals, mean_log_volume


def diagonalise(terms: Terms, grid: Sequence[int]) -> Eigenbasis:
    """The frozen basis of terms with one matrix per axis, or of any two terms."""
    by_axis = zip(*lax.stop_gradient(terms), strict=True)
    vectors, values, logs = zip(*map(_diagonalise_axis, by_axis, grid), strict=True)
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


@jax.custom_jvp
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


def _rotated(term: Term, basis: Eigenbasis) -> Term:
    """Each factor as `Vᵀ F V`. Scalars only meet orthogonal bases."""
    return tuple(
        product(V.T, product(F, V)) if F.ndim else F
        for F, V in zip(term, basis.vectors, strict=True)
    )


@jax.custom_jvp
def logdet(terms: Terms, basis: Eigenbasis) -> Float[Array, ""]:
    """`log det M`, with first and second derivatives. A third raises."""
    return jnp.sum(jnp.log(basis.spectrum)) + basis.log_volume


@logdet.defjvp
def _logdet_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    slopes = jax.tree.map(
        lambda G, dF: jnp.sum(G * dF), _logdet_gradient(*primals), tangents[0]
    )
    return logdet(*primals), total(jax.tree.leaves(slopes))


@jax.custom_jvp
def _logdet_gradient(terms: Terms, basis: Eigenbasis) -> Terms:
    def from_values(values: Terms) -> Array:
        return jnp.sum(jnp.log(basis._replace(values=values).spectrum))

    def rotate_back(F: Array, V: Array, slope: Array) -> Array:
        return product(V * slope, V.T) if F.ndim else jnp.sum(slope)

    slopes = jax.grad(from_values)(basis.values)
    return tuple(
        tuple(map(rotate_back, term, basis.vectors, slope))
        for term, slope in zip(terms, slopes, strict=True)
    )


def _logdet_expansion(change: Terms, basis: Eigenbasis) -> Float[Array, ""]:
    """`log det` to second order in a change of the terms, up to a constant.

    With `D` the spectrum and `X = D⁻¹ Vᵀ M V`, which is `I` at no change,
    `log det X ≈ 2 tr X − ½ tr X² − 3n/2`.
    """

    def moved(values: Array, dF: Array) -> Array:
        return jnp.diag(values) + dF if dF.ndim else values[0] + dF

    def diagonal(F: Array, values: Array) -> Array:
        return jnp.diagonal(F) if F.ndim else jnp.full_like(values, F)

    def hadamard(F: Array, G: Array) -> Array:
        if F.ndim == G.ndim:
            return F * G.T
        return jnp.diag(jnp.diagonal(F * G))

    terms = [
        tuple(map(moved, values, _rotated(term, basis)))
        for values, term in zip(basis.values, change, strict=True)
    ]
    weights = 1 / basis.spectrum[..., None]
    linear = total(outer(map(diagonal, term, basis.values[0])) for term in terms)
    squares = tuple(tuple(map(hadamard, s, t)) for s in terms for t in terms)
    return jnp.sum(weights * (2 * linear[..., None] - matmul(squares, weights) / 2))


@jax.custom_jvp
def _last_order(terms: Terms) -> Terms:
    return terms


@_last_order.defjvp
def _last_order_jvp(primals: tuple, tangents: tuple) -> tuple:
    raise NotImplementedError(
        "The log-determinant of a sum of Kronecker products has first and second "
        "derivatives only. For higher orders, pass the operator's `.as_matrix()`."
    )


@_logdet_gradient.defjvp
def _logdet_gradient_jvp(primals: tuple, tangents: tuple) -> tuple[Terms, Terms]:
    terms, basis = primals
    no_change = jax.tree.map(lambda F: F - lax.stop_gradient(F), _last_order(terms))
    gradient = jax.grad(functools.partial(_logdet_expansion, basis=basis))
    _, curvature = jax.jvp(gradient, (no_change,), (tangents[0],))
    return _logdet_gradient(terms, basis), curvature


@jax.custom_jvp
def inverse_diagonal(
    terms: Terms, basis: Eigenbasis, left: Term, right: Term
) -> Float[Array, "*out"]:
    """`diag(L M⁻¹ Rᵀ)` for the Kronecker products `L` of `left` and `R` of `right`.

    For `n` cells and sides `m`, the value costs `n Σm`, a first derivative `n Σm²`
    and higher ones `n² Σm`, all in memory linear in `n`.
    """
    return _frozen_diagonal(basis, left, right)


def _projected(term: Term, basis: Eigenbasis) -> Term:
    """Each factor times its basis, as a matrix."""
    products = map(product, term, basis.vectors)
    return tuple(
        P if P.ndim else P * jnp.eye(values.size, dtype=P.dtype)
        for P, values in zip(products, basis.values[0], strict=True)
    )


def _frozen_diagonal(basis: Eigenbasis, left: Term, right: Term) -> Array:
    pairs = map(operator.mul, _projected(left, basis), _projected(right, basis))
    return apply(tuple(pairs), 1 / basis.spectrum[..., None])[..., 0]


def _diagonal_slope(
    basis: Eigenbasis, left: Term, right: Term, d_terms: Terms
) -> Float[Array, "*out"]:
    """`−diag(L M⁻¹ dM M⁻¹ Rᵀ)`. Each part of `dM` is diagonal on all axes but one."""
    P, Q = _projected(left, basis), _projected(right, basis)
    pairs = tuple(map(operator.mul, P, Q))
    weights, one = 1 / basis.spectrum, jnp.ones((), P[0].dtype)

    def along(axis: int, dF: Array, values: Term) -> Array:
        others = outer((*values[:axis], one[None], *values[axis + 1 :]))
        if dF.ndim == 0:
            return dF * apply(pairs, (others * weights**2)[..., None])[..., 0]

        @jax.checkpoint
        def line(w: Array) -> Array:
            return jnp.sum(product(P[axis] * w, dF) * (Q[axis] * w), 1)

        lines = jnp.moveaxis(weights, axis, -1)
        sums = lax.map(line, lines.reshape(-1, lines.shape[-1]))
        sums = jnp.moveaxis(sums.reshape(*lines.shape[:-1], -1), -1, axis)
        rest = (*pairs[:axis], one, *pairs[axis + 1 :])
        return apply(rest, (others * sums)[..., None])[..., 0]

    return -total(
        along(axis, dF, values)
        for d_term, values in zip(d_terms, basis.values, strict=True)
        for axis, dF in enumerate(_rotated(d_term, basis))
    )


def _diagonal_by_solves(
    terms: Terms, basis: Eigenbasis, left: Term, right: Term
) -> Float[Array, "*out"]:
    sizes = [values.size for values in basis.values[0]]
    out = [len(F) if F.ndim else size for F, size in zip(left, sizes, strict=True)]

    @jax.checkpoint
    def entry(cell: Array) -> Array:
        unit = jax.nn.one_hot(cell, math.prod(out), dtype=left[0].dtype)
        a, b = (apply(transposed(s), unit.reshape(*out, 1)) for s in (left, right))
        return jnp.sum(a * solve(terms, basis, b))

    return lax.map(entry, jnp.arange(math.prod(out))).reshape(out)


@jax.custom_jvp
def _is_differentiated(arguments: tuple) -> Float[Array, ""]:
    """1 where a derivative passes through this call, and otherwise 0."""
    return jnp.zeros(())


_is_differentiated.defjvp(lambda _, __: (jnp.ones(()), jnp.zeros(())))


@inverse_diagonal.defjvp
def _inverse_diagonal_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    terms, basis, left, right = primals

    def first_order(d_terms: Terms, *d_sides: Term) -> Array:
        frozen = functools.partial(_frozen_diagonal, basis)
        _, through_sides = jax.jvp(frozen, (left, right), d_sides)
        return through_sides + _diagonal_slope(basis, left, right, d_terms)

    def any_order(*changes: tuple) -> Array:
        def by_solves(terms: Terms, left: Term, right: Term) -> Array:
            return _diagonal_by_solves(terms, basis, left, right)

        return jax.jvp(by_solves, (terms, left, right), changes)[1]

    # Both branches give the same slope, but only the slow one can be differentiated
    # again. The condition is a constant, so the compiler keeps just one of them.
    again = _is_differentiated((terms, left, right)) > 0
    slope = lax.cond(again, any_order, first_order, tangents[0], *tangents[2:])
    return inverse_diagonal(*primals), slope
