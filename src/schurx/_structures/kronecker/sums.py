"""Sums of Kronecker products that share an eigenbasis."""

import abc
import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ..._core import general
from ..._core.algebra import add, scale
from ..._core.diagonal import Diagonal
from ..._core.factor import Columns, Factor, Need, Scalar, Vector
from ..._core.inputs import MatrixLike
from ..._core.operator import Operator
from ..._core.refusal import Guard
from ..._core.restriction import Masked
from ..._core.rows import Rows
from ..._numerics import lapack, sizes, white
from ..._numerics.batching import proven_or
from ..._numerics.loops import total
from ..._numerics.roundoff import epsilon
from ..grid import Grid
from ..grid.operator import Uneven, gaps_plan
from .inverse import identity
from .operator import Kronecker, as_factors
from .pinned import factor_with_pins
from .spectral import SpectralFactor, as_term, is_uniform, spectral_factor


def on_one_axis(factor: Operator, axis: int, sides: tuple[int, ...]) -> Kronecker:
    """`I ⊗ … ⊗ factor ⊗ … ⊗ I`."""
    ones = [Diagonal(jnp.ones((), factor.dtype), side, True) for side in sides]
    # The constructor would open up a factor that is itself a product.
    return Kronecker(*ones).replace(factors=(*ones[:axis], factor, *ones[axis + 1 :]))


class Separable(Grid):
    """A sum of `Kronecker` terms with the same square sides."""

    @property
    @abc.abstractmethod
    def terms(self) -> tuple[Kronecker, ...]:
        """Two terms, or any number with one matrix on each axis between them."""

    @property
    @abc.abstractmethod
    def sides(self) -> tuple[int, ...]:
        """The shape of the grid."""

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(self.sides), math.prod(self.sides)

    @property
    def dtype(self) -> np.dtype:
        return self.children()[0].dtype

    @property
    def symmetric(self) -> bool:
        return all(child.symmetric for child in self.children())

    @property
    def semidefinite(self) -> bool:
        return all(child.semidefinite for child in self.children())

    def matmul(self, x: Columns) -> Columns:
        return total(term.matmul(x) for term in self.terms)

    def diagonal(self) -> Vector:
        return total(term.diagonal() for term in self.terms)

    def magnitude(self) -> Vector:
        return total(term.magnitude() for term in self.terms)

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        return total(term.block(rows, columns) for term in self.terms)

    def verify(self, need: Need, rows: Rows) -> Guard:
        def semidefinite() -> Array:
            if general.are_few(rows):
                return general.block_is_semidefinite(self, rows)
            by_parts = [general.holds(child, need) for child in self.children()]
            return proven_or(
                jnp.all(jnp.stack(by_parts)), lambda: general.has_factor(self)
            )

        parts = (general.verified(child, Need.SYMMETRIC) for child in self.children())
        return math.prod(parts) * general.verdict(need, True, semidefinite)

    @property
    def _is_crowded(self) -> bool:
        """Whether two matrices on one axis leave no freedom to keep the identity so."""
        axes = zip(*(term.factors for term in self.terms), strict=True)
        return any(sum(not is_uniform(F) for F in axis) > 1 for axis in axes)

    def factor(self, need: Need) -> Factor:
        # A pair has no common basis if its sum is singular, or both are indefinite.
        if self._is_crowded and general.turns_dense(self):
            return Operator.factor(self, need)
        return super().factor(need)

    def whole_factor(self, need: Need) -> SpectralFactor:
        terms = tuple(as_term(term.factors) for term in self.terms)
        metric = None if self._is_crowded else identity(terms[0])
        valid = general.verified(self, Need.SYMMETRIC)
        return spectral_factor(terms, self.sides, metric, valid, need)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        if not self.semidefinite and general.turns_dense(self):
            return general.dense_root(self).draw(key, count)  # A term is indefinite.
        # Independent draws of the terms need no eigenvectors, so they are smooth.
        keys = white.split(key, len(self.terms))
        return total(
            term.draw(k, count) for term, k in zip(self.terms, keys, strict=True)
        )

    def plan(self) -> str:
        sides = " × ".join(map(str, self.sides))
        return f"Kronecker eigenbasis on sides m = {sides}, O(Σm³ + n Σm)"


class NoisyKronecker(Separable):
    """A `Kronecker` plus a multiple of the identity, or plus another `Kronecker`."""

    signal: Kronecker
    noise: Operator

    @property
    def sides(self) -> tuple[int, ...]:
        return self.signal.sides

    @property
    def terms(self) -> tuple[Kronecker, ...]:
        return self.signal, as_kronecker(self.noise, self.sides)

    @property
    def has_noise(self) -> bool:
        return True

    def transpose(self) -> Operator:
        return add(self.signal.transpose(), self.noise.transpose())

    def scaled(self, scalar: Scalar) -> Operator:
        return add(scale(self.signal, scalar), scale(self.noise, scalar))

    def _noise(self) -> Vector:
        return self.noise._noise()


def as_kronecker(operator: Operator, sides: tuple[int, ...]) -> Kronecker:
    """A `Kronecker` as it is, and a multiple of the identity as one."""
    if isinstance(operator, Kronecker):
        return operator
    assert isinstance(operator, Diagonal) and operator.uniform
    return on_one_axis(Diagonal(operator.values, sides[0], operator.declared), 0, sides)


class KroneckerSum(Separable):
    """`A ⊗ I + I ⊗ B`, and likewise for more factors, never formed.

    It is the precision of a field whose neighbours along each axis pull on it
    independently, such as the Laplacian of a lattice. For n cells and sides m, solves,
    the log-determinant and all variances cost O(Σm³ + n Σm).

    Args:
        *factors: Square matrices of any kind. Only their sum need be definite.

    Examples:
        >>> import schurx as sx
        >>> precision = sx.KroneckerSum([[2, -1], [-1, 2]], [[1, 0], [0, 1]])
        >>> sx.variance(sx.inv(precision)).round(6).tolist()
        [0.375, 0.375, 0.375, 0.375]
    """

    factors: tuple[Operator, ...]

    def __init__(self, *factors: MatrixLike):
        self.factors = as_factors(KroneckerSum, factors)
        for factor in self.factors:
            if factor.shape[0] != factor.shape[1]:
                raise ValueError(
                    f"One of `factors` has shape {factor.shape}, but it must be square."
                )

    @property
    def sides(self) -> tuple[int, ...]:
        return tuple(factor.shape[0] for factor in self.factors)

    @property
    def terms(self) -> tuple[Kronecker, ...]:
        return tuple(on_one_axis(F, j, self.sides) for j, F in enumerate(self.factors))

    def transpose(self) -> Operator:
        return KroneckerSum(*(factor.transpose() for factor in self.factors))

    def scaled(self, scalar: Scalar) -> Operator:
        return KroneckerSum(*(scale(factor, scalar) for factor in self.factors))

    def with_gaps(self, mask: Rows) -> Operator:
        if sizes.has_few_gaps(mask.most_gaps):
            return Masked(self, mask, 1.0, factor_with_pins, gaps_plan(self, mask))
        # Many pins make a precision well conditioned, so iterate on it directly.
        return Uneven(self, Diagonal(jnp.zeros(self.shape[0], self.dtype))).masked(mask)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        # Moving a multiple of the identity between factors leaves the sum as it is.
        spectra = [
            lapack.eigh(F)[0] if F.ndim else F[None]
            for F in lax.stop_gradient(as_term(self.factors))
        ]
        least = jnp.stack([values[0] for values in spectra])
        size = jnp.stack([jnp.max(jnp.abs(values)) for values in spectra])
        indefinite = jnp.any(least < -16 * epsilon(self.dtype) * size)
        shifts = jnp.where(indefinite, jnp.mean(least) - least, 0)
        balanced = (
            add(factor, Diagonal(shift, factor.shape[0]))
            for factor, shift in zip(self.factors, shifts, strict=True)
        )
        return Separable.draw(
            self.replace(factors=tuple(map(general.promise, balanced))), key, count
        )
