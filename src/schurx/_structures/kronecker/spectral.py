"""The factor of Kronecker products that one eigenbasis per axis makes diagonal."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._core.diagonal import Diagonal
from ..._core.factor import Columns, Need, Scalar, Vector, regularise
from ..._core.general import densified
from ..._core.operator import Operator
from ..._core.refusal import Guard
from ..._numerics import effort
from ..._numerics.loops import total
from ..._numerics.roundoff import arithmetic_epsilon, epsilon, positive_or_one
from ..grid import GridFactor
from . import eigenbasis, inverse, logdet
from .eigenbasis import Eigenbasis, Term, Terms, outer
from .inverse import CellSolver, identity


def is_uniform(operator: Operator) -> bool:
    return isinstance(operator, Diagonal) and operator.uniform


def as_term(factors: Sequence[Operator]) -> Term:
    """Each factor as a matrix, or as a scalar if it is a multiple of the identity."""
    return tuple(
        F.values if isinstance(F, Diagonal) and F.uniform else densified(F)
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

    @classmethod
    def of(
        cls,
        terms: Terms,
        basis: Eigenbasis,
        metric: Term | None,
        valid: Guard,
        need: Need,
    ) -> "SpectralFactor":
        """Any jitter is in proportion to `metric`, whose values end the basis's."""
        own = basis._replace(values=basis.values[: len(terms)])
        dtype, spectrum = own.spectrum.dtype, own.spectrum
        size = total(jnp.abs(outer(values)) for values in own.values)
        least = 4 * epsilon(dtype) * size
        if effort.is_provisional(dtype):
            least = 256 * epsilon(dtype) * jnp.max(size)
        if metric is None or not need.allows_jitter:
            found = jnp.all(spectrum > least)
            valid *= regularise(Need.DEFINITE, lambda _: (None, found), dtype)[2]
            return cls(
                jnp.zeros(size.size, dtype), jnp.asarray(valid, dtype), terms, own
            )

        first, *others = basis.values[-1]
        units = outer(basis.values[-1])
        typical = positive_or_one(jnp.mean(size / units))
        norm = (
            jnp.max(size / units) / typical * arithmetic_epsilon(dtype) / epsilon(dtype)
        )

        def attempt(level: Scalar) -> tuple[None, Array]:
            return None, jnp.all(spectrum + level * typical * units > least)

        _, level, found = regularise(need, attempt, dtype, jnp.maximum(2 * norm, 1))
        jitter = level * typical * metric[0], *metric[1:]
        basis = own._replace(values=(*own.values, (level * typical * first, *others)))
        added = _diagonal(jitter, basis.grid).ravel()
        return cls(added, jnp.asarray(valid * found, dtype), (*terms, jitter), basis)

    def _on_grid(self, rhs: Columns) -> Float[Array, "*grid k"]:
        return rhs.reshape(*self.basis.grid, rhs.shape[1])

    def solve(self, rhs: Columns) -> Columns:
        solution = eigenbasis.solve(self.terms, self.basis, self._on_grid(rhs))
        return self.valid * solution.reshape(rhs.shape)

    def inv_quad(self, rhs: Columns) -> Float[Array, " k"]:
        return self.valid * eigenbasis.inv_quad(
            self.terms, self.basis, self._on_grid(rhs)
        )

    def logdet(self) -> Scalar:
        return self.valid * logdet.logdet(self.terms, self.basis)

    def sandwich(self, left: Term, right: Term) -> Vector:
        """`diag(⊗left M⁻¹ ⊗rightᵀ)`."""
        # At unit size, one side times the other cannot overflow.
        sizes = [positive_or_one(jnp.max(jnp.abs(F))) for F in lax.stop_gradient(left)]
        left = tuple(map(jnp.divide, left, sizes))
        diagonal = inverse.inverse_diagonal(self.basis, self.terms, left, right)
        return self.valid * math.prod(sizes) * diagonal.ravel()

    def inverse_diagonal(self) -> Vector:
        return self.sandwich(identity(self.terms[0]), identity(self.terms[0]))

    def inverse_trace(self, other: Term) -> Scalar:
        """`tr(M⁻¹ ⊗other)`."""
        return self.valid * inverse.inverse_trace(self.basis, self.terms, other)

    def inverse_column(self, cells: Int[Array, " g"]) -> Callable[[Array], Array]:
        solver = CellSolver.of(self.basis, self.terms, cells)
        return lambda cell: self.valid * solver.column(cell)

    def inverse_mixture(
        self, cells: Int[Array, " g"], left: Term | None = None
    ) -> Callable[[Array], Vector]:
        solver, image = CellSolver.of(self.basis, self.terms, cells), self.basis.vectors
        if left is not None:
            image = tuple(map(eigenbasis.product, left, image))
        return lambda weights: solver.combination(image, self.valid * weights)


def spectral_factor(
    terms: Terms, grid: Sequence[int], metric: Term | None, valid: Guard, need: Need
) -> SpectralFactor:
    """Diagonalise the terms together with `metric`, a positive diagonal term."""
    basis = eigenbasis.diagonalise(terms + ((metric,) if metric else ()), grid)
    return SpectralFactor.of(terms, basis, metric, valid, need)
