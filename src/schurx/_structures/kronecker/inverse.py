"""Parts of the inverse of a sum of Kronecker products: diagonal, trace, columns."""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..._numerics.loops import total
from ..._numerics.promotion import custom_jvp
from ..._numerics.roundoff import full_precision, is_differentiated
from .eigenbasis import (
    Eigenbasis,
    Term,
    Terms,
    apply,
    hadamard,
    matmul,
    outer,
    product,
    rotated,
    solve,
    transposed,
)


@custom_jvp
def inverse_diagonal(
    basis: Eigenbasis, terms: Terms, left: Term, right: Term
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
        P if P.ndim else P * jnp.eye(size, dtype=P.dtype)
        for P, size in zip(products, basis.grid, strict=True)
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
        for axis, dF in enumerate(rotated(d_term, basis))
    )


def _diagonal_by_solves(
    basis: Eigenbasis, terms: Terms, left: Term, right: Term
) -> Float[Array, "*out"]:
    out = [len(F) if F.ndim else m for F, m in zip(left, basis.grid, strict=True)]

    @jax.checkpoint
    def entry(cell: Array) -> Array:
        unit = jax.nn.one_hot(cell, math.prod(out), dtype=left[0].dtype)
        a, b = (apply(transposed(s), unit.reshape(*out, 1)) for s in (left, right))
        return jnp.sum(a * solve(terms, basis, b))

    return lax.map(entry, jnp.arange(math.prod(out))).reshape(out)


def _slope(quick: Callable, smooth: Callable, primals: tuple, tangents: tuple) -> Array:
    """`quick(*tangents)`, or the equal slope of `smooth` if it is differentiated again.

    The condition is a constant, so the compiler keeps only one of the two.
    """

    def slow(*tangents: tuple) -> Array:
        return jax.jvp(smooth, primals, tangents)[1]

    return lax.cond(is_differentiated(primals), slow, quick, *tangents)


@inverse_diagonal.defjvp
def _inverse_diagonal_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    basis, terms, left, right = primals

    def quick(d_terms: Terms, *d_sides: Term) -> Array:
        frozen = functools.partial(_frozen_diagonal, basis)
        _, through_sides = jax.jvp(frozen, (left, right), d_sides)
        return through_sides + _diagonal_slope(basis, left, right, d_terms)

    smooth = functools.partial(_diagonal_by_solves, basis)
    return inverse_diagonal(*primals), _slope(quick, smooth, primals[1:], tangents[1:])


def identity(term: Term) -> Term:
    return (jnp.ones((), term[0].dtype),) * len(term)


def _in_basis(other: Term, basis: Eigenbasis) -> Term:
    pairs = zip(basis.vectors, _projected(other, basis), strict=True)
    return tuple(product(V.T, P) for V, P in pairs)


def _frozen_trace(basis: Eigenbasis, other: Term) -> Float[Array, ""]:
    return jnp.sum(outer(map(jnp.diagonal, _in_basis(other, basis))) / basis.spectrum)


@custom_jvp
def inverse_trace(basis: Eigenbasis, terms: Terms, other: Term) -> Float[Array, ""]:
    """`tr(M⁻¹ ⊗other)`. Its first derivative costs no more than its value."""
    return _frozen_trace(basis, other)


@inverse_trace.defjvp
def _inverse_trace_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    basis, _, other = primals

    def quick(d_terms: Terms, d_other: Term) -> Array:
        frozen = functools.partial(_frozen_trace, basis)
        weights, target = 1 / basis.spectrum[..., None], _in_basis(other, basis)
        changes = []
        for d_term, values in zip(d_terms, basis.values, strict=True):
            still = tuple(map(hadamard, map(jnp.diag, values), target))
            for j, dF in enumerate(rotated(d_term, basis)):
                changes.append((*still[:j], hadamard(dF, target[j]), *still[j + 1 :]))
        through_terms = jnp.sum(weights * matmul(tuple(changes), weights))
        return jax.jvp(frozen, (other,), (d_other,))[1] - through_terms

    def smooth(terms: Terms, other: Term) -> Array:
        return jnp.sum(_diagonal_by_solves(basis, terms, other, identity(other)))

    return inverse_trace(*primals), _slope(quick, smooth, primals[1:], tangents[1:])


def _read_cells(term: Term, cells: Int[Array, " g"], X: Float[Array, "*grid"]) -> Array:
    """Some entries of `(⊗ term) X`, for at most the price of one axis's product."""
    places = jnp.unravel_index(cells, X.shape)
    first = int(np.argmax(X.shape))
    F, X = term[first], jnp.moveaxis(X, first, 0)
    if F.ndim and len(cells) < len(F):
        X = jnp.tensordot(F[places[first]], X, 1, precision=full_precision())
    else:
        X = jnp.tensordot(F, X, 1, precision=full_precision()) if F.ndim else F * X
        X = X[places[first]]
    for axis, (F, place) in enumerate(zip(term, places, strict=True)):
        if axis != first:
            rows = (
                F[place]
                if F.ndim
                else F * jax.nn.one_hot(place, X.shape[1], dtype=X.dtype)
            )
            X = jnp.sum(jnp.expand_dims(rows, range(2, X.ndim)) * X, 1)
    return X


class CellSolver(NamedTuple):
    """Products with the columns of `M⁻¹` at a few cells, kept in the eigenbasis.

    That saves most of a full solve's changes of basis.
    """

    basis: Eigenbasis
    terms: Terms
    """The live terms in that basis."""
    cells: Int[Array, " g"]

    @classmethod
    def of(cls, basis: Eigenbasis, terms: Terms, cells: Array) -> "CellSolver":
        return cls(basis, tuple(rotated(term, basis) for term in terms), cells)

    def _divide(self, coefficients: Float[Array, "*grid"]) -> Float[Array, "*grid"]:
        return lax.custom_linear_solve(
            lambda X: matmul(self.terms, X[..., None])[..., 0],
            coefficients,
            lambda _, B: B / self.basis.spectrum,
            symmetric=True,
        )

    def column(self, cell: Int[Array, ""]) -> Float[Array, " g"]:
        """`M⁻¹[cells, cell]`."""
        vectors, grid = self.basis.vectors, self.basis.grid
        unit = outer(
            V[place] if V.ndim else jax.nn.one_hot(place, size, dtype=V.dtype)
            for V, place, size in zip(
                vectors, jnp.unravel_index(cell, grid), grid, strict=True
            )
        )
        return _read_cells(vectors, self.cells, self._divide(unit))

    def combination(self, image: Term, weights: Float[Array, " g"]) -> Array:
        """`L M⁻¹[:, cells] weights`, given each factor of `L V` in `image`."""
        read = functools.partial(_read_cells, self.basis.vectors, self.cells)
        (coefficients,) = jax.linear_transpose(read, self.basis.spectrum)(weights)
        return apply(image, self._divide(coefficients)[..., None]).ravel()
