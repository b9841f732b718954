"""Sums of Kronecker products that share an eigenbasis."""

import abc
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ..._core.algebra import add, scale
from ..._core.factor import Columns, Need, Scalar, Vector
from ..._core.inputs import MatrixLike
from ..._core.operator import Operator, for_each_member
from ..._core.selection import Mask, Selection
from ..._numerics.kronecker import total
from ..._numerics.kronecker_inverse import identity
from ..._numerics.roundoff import epsilon
from ..diagonal import Diagonal
from ..gaps import Grid
from ..gaps.operator import Uneven, has_few_gaps
from .operator import Kronecker, as_factors
from .pinned import PinnedLattice
from .spectral import SpectralFactor, as_term, spectral_factor


def on_one_axis(factor: Operator, axis: int, sides: tuple[int, ...]) -> Kronecker:
    """`I ⊗ … ⊗ factor ⊗ … ⊗ I`."""
    ones = [Diagonal(jnp.ones((), factor.dtype), side, True) for side in sides]
    return Kronecker(*ones[:axis], factor, *ones[axis + 1 :])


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

    def block(self, rows: Selection, columns: Selection) -> Float[Array, "r c"]:
        return total(term.block(rows, columns) for term in self.terms)

    @for_each_member
    def as_matrix(self) -> Float[Array, "n n"]:
        return total(term.as_matrix() for term in self.terms)

    def verify_symmetric(self, rows: Selection | None = None) -> Scalar | float:
        return math.prod(child.verify_symmetric() for child in self.children())

    def whole_factor(self, need: Need, for_gaps: bool = False) -> SpectralFactor:
        terms = tuple(as_term(term.factors) for term in self.terms)
        # Two matrices on one axis leave no freedom to keep the identity diagonal.
        crowded = any(
            sum(F.ndim for F in axis) > 2 for axis in zip(*terms, strict=True)
        )
        metric = None if crowded else identity(terms[0])
        valid = self.verify_symmetric()
        return spectral_factor(terms, self.sides, metric, valid, need, for_gaps)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        # Independent draws of the terms need no eigenvectors, so they are smooth.
        keys = jax.random.split(key, len(self.terms))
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

    def promised(self) -> Operator:
        return add(self.signal.promised(), self.noise)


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

    def with_gaps(self, mask: Mask) -> Operator:
        if has_few_gaps(mask):
            return PinnedLattice(self, mask, 1.0)
        # Many pins make a precision well conditioned, so iterate on it directly.
        return Uneven(self, Diagonal(jnp.zeros(self.shape[0], self.dtype))).masked(mask)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        # Moving a multiple of the identity between factors leaves the sum as it is.
        spectra = [
            jnp.linalg.eigvalsh(F) if F.ndim else F[None]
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
        return Separable.draw(KroneckerSum(*balanced), key, count)
