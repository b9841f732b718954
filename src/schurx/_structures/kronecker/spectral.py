"""The factor of Kronecker products that one eigenbasis per axis makes diagonal."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._core.factor import (
    NOT_DEFINITE,
    NOT_SEMIDEFINITE,
    Columns,
    Need,
    Scalar,
    Vector,
)
from ..._core.operator import Operator
from ..._core.refusal import require
from ..._numerics import kronecker, kronecker_inverse, kronecker_logdet
from ..._numerics.kronecker import Eigenbasis, Term, Terms, outer
from ..._numerics.kronecker_inverse import CellSolver, identity
from ..._numerics.roundoff import epsilon, leeway, positive_or_one
from ..diagonal import Diagonal
from ..gaps import GridFactor
from ..gaps.factors import WHOLE_SINGULAR, headroom


def is_uniform(operator: Operator) -> bool:
    return isinstance(operator, Diagonal) and operator.uniform


def as_term(factors: Sequence[Operator]) -> Term:
    """Each factor as a matrix, or as a scalar if it is a multiple of the identity."""
    return tuple(
        F.values if isinstance(F, Diagonal) and F.uniform else F.densified()
        for F in factors
    )


def _diagonal(term: Term, grid: Sequence[int]) -> Float[Array, "*grid"]:
    return outer(
        jnp.diagonal(F) if F.ndim else jnp.full(size, F)
        for F, size in zip(term, grid, strict=True)
    )


class SpectralFactor(GridFactor):
    terms: Terms
    basis: Eigenbasis
    valid: Scalar

    @classmethod
    def of(
        cls, terms: Terms, basis: Eigenbasis, valid: Scalar | float, message: str
    ) -> "SpectralFactor":
        size = kronecker.total(jnp.abs(outer(values)) for values in basis.values)
        valid *= require(basis.spectrum > 4 * epsilon(size.dtype) * size, message)
        return cls(
            jnp.zeros(size.size, size.dtype),
            terms,
            basis,
            jnp.asarray(valid, size.dtype),
        )

    @property
    def magnitude(self) -> Vector:
        diagonals = (jnp.abs(_diagonal(term, self.basis.grid)) for term in self.terms)
        return kronecker.total(diagonals).ravel()

    def _on_grid(self, rhs: Columns) -> Float[Array, "*grid k"]:
        return rhs.reshape(*self.basis.grid, rhs.shape[1])

    def solve(self, rhs: Columns) -> Columns:
        solution = kronecker.solve(self.terms, self.basis, self._on_grid(rhs))
        return self.valid * solution.reshape(rhs.shape)

    def inv_quad(self, rhs: Columns) -> Float[Array, " k"]:
        return self.valid * kronecker.inv_quad(
            self.terms, self.basis, self._on_grid(rhs)
        )

    def logdet(self) -> Scalar:
        return self.valid * kronecker_logdet.logdet(self.terms, self.basis)

    def sandwich(self, left: Term, right: Term) -> Vector:
        """`diag(⊗left M⁻¹ ⊗rightᵀ)`."""
        # At unit size, one side times the other cannot overflow.
        sizes = [positive_or_one(jnp.max(jnp.abs(F))) for F in lax.stop_gradient(left)]
        left = tuple(map(jnp.divide, left, sizes))
        diagonal = kronecker_inverse.inverse_diagonal(
            self.basis, self.terms, left, right
        )
        return self.valid * math.prod(sizes) * diagonal.ravel()

    def inverse_diagonal(self) -> Vector:
        return self.sandwich(identity(self.terms[0]), identity(self.terms[0]))

    def inverse_trace(self, other: Term) -> Scalar:
        """`tr(M⁻¹ ⊗other)`."""
        return self.valid * kronecker_inverse.inverse_trace(
            self.basis, self.terms, other
        )

    def inverse_column(self, cells: Int[Array, " g"]) -> Callable[[Array], Array]:
        solver = CellSolver.of(self.basis, self.terms, cells)
        return lambda cell: self.valid * solver.column(cell)

    def inverse_mixture(
        self, cells: Int[Array, " g"], left: Term | None = None
    ) -> Callable[[Array], Vector]:
        solver, image = CellSolver.of(self.basis, self.terms, cells), self.basis.vectors
        if left is not None:
            image = tuple(map(kronecker.product, left, image))
        return lambda weights: solver.combination(image, self.valid * weights)


def spectral_factor(
    terms: Terms,
    grid: Sequence[int],
    metric: Term | None,
    valid: Scalar | float,
    need: Need,
    for_gaps: bool,
) -> SpectralFactor:
    """Diagonalise the terms together with `metric`, a positive diagonal term.

    If `need` allows a singular sum, its jitter is in proportion to the metric.
    """
    joint = kronecker.diagonalise(terms + ((metric,) if metric else ()), grid)
    basis = joint._replace(values=joint.values[: len(terms)])
    if metric is None or need is not Need.SEMIDEFINITE:
        message = WHOLE_SINGULAR if for_gaps else NOT_DEFINITE
        return SpectralFactor.of(terms, basis, valid, message)
    first, *others = joint.values[-1]
    level = _jitter_level(basis.spectrum / outer(joint.values[-1]), for_gaps)
    jitter = level * metric[0], *metric[1:]
    basis = basis._replace(values=(*basis.values, (level * first, *others)))
    factor = SpectralFactor.of((*terms, jitter), basis, valid, NOT_SEMIDEFINITE)
    return dataclasses.replace(factor, jitter=_diagonal(jitter, grid).ravel())


def _jitter_level(eigenvalues: Float[Array, "*grid"], for_gaps: bool) -> Scalar:
    """Zero, unless the least eigenvalue is lost in the round-off of a variance."""
    eps, typical = epsilon(eigenvalues.dtype), positive_or_one(jnp.mean(eigenvalues))
    level = headroom(for_gaps) * eps * jnp.maximum(jnp.max(eigenvalues), typical)
    level = jnp.minimum(level, leeway(eigenvalues.dtype) * typical)
    return jnp.where(jnp.min(eigenvalues) <= 4 * eps * typical, level, 0)
