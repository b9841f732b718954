"""The dense factor of a matrix made of parts, whose entries have lost digits."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._numerics import dense, roundoff, square_root
from .._numerics.lapack import Square
from . import rules
from .algebra import Scaled, Sum
from .dense_factor import CholeskyFactor
from .diagonal import Diagonal
from .factor import Columns, Need, RegularisedFactor, Scalar, Vector, frozen, regularise
from .inverse import Inverse
from .low_rank import LowRankUpdate
from .operator import Operator
from .products import Congruence
from .restriction import Masked
from .zero import Zero

TOO_UNEVEN = (
    "One part of the {subject} is so much wider than another that rounding loses "
    "the narrower. Give a vague prior as `flat`, or as a precision."
)


def roughened(operator: Operator, level: Scalar | float) -> Operator:
    """The operator with jitter where its rounding is: in each part that was given.

    On the diagonal of the whole, it would drown the noise that we are here to keep.
    """
    if isinstance(operator, Diagonal | Inverse | Zero):  # These stay semidefinite.
        return operator
    if isinstance(operator, Sum):
        return Sum(roughened(operator.left, level), roughened(operator.right, level))
    if isinstance(operator, Scaled | Masked):
        return operator.replace(parent=roughened(operator.parent, level))
    if isinstance(operator, Congruence):
        return operator.replace(cov=roughened(operator.cov, level))
    if (
        isinstance(operator, LowRankUpdate)
        and operator.positive
        and not operator.full_core
    ):
        return operator.over(roughened(operator.base, level))
    unit = lax.stop_gradient(operator.magnitude())
    return Sum(operator, Diagonal((level * unit).astype(operator.dtype), None, True))


def _own_noise(operator: Operator) -> Vector:
    """The size of the terms that reach each row through no map."""
    if isinstance(operator, Sum):
        return _own_noise(operator.left) + _own_noise(operator.right)
    if isinstance(operator, Masked):
        return jnp.where(operator.keep, _own_noise(operator.parent), 1)
    if isinstance(operator, Scaled | LowRankUpdate):
        return _own_noise(*operator.children())
    return (
        operator._noise() if isinstance(operator, Congruence) else operator.magnitude()
    )


class SquareRootFactor(RegularisedFactor):
    """`T A Tᵀ = inner`, for a frozen T that makes it nearly the identity."""

    level: Scalar
    """The share by which A was `roughened`. `jitter` is about what that adds."""
    ridge: Vector
    """What was added to rows without noise, to part those that repeat each other."""
    basis: Square
    inner: CholeskyFactor

    @classmethod
    def of(cls, operator: Operator, need: Need) -> "SquareRootFactor":
        fixed = frozen(operator)
        size, eps = roundoff.units_of(fixed.magnitude()), roundoff.epsilon(fixed.dtype)
        exact = _own_noise(fixed) == 0
        # With noise in every row, any definite matrix has an answer as it stands.
        least = 4 * jnp.where(
            jnp.any(exact), eps, roundoff.arithmetic_epsilon(size.dtype)
        )

        def split(rung: Scalar) -> tuple[Scalar, Vector]:
            # The first rung adds the ridge alone.
            ridge = jnp.where(rung > 0, exact * eps**1.5 * size, 0)
            return jnp.where(rung < 2 * eps, 0, rung), ridge

        def gram(operator: Operator, rung: Scalar, basis: Square) -> Square:
            level, ridge = split(rung)
            images = (
                roughened(operator, level).matmul(basis.T) + ridge[:, None] * basis.T
            )
            return square_root.gram(basis, images)

        def attempt(rung: Scalar) -> tuple[Square, Array]:
            basis, found = square_root.whitening_basis(
                lambda basis: gram(fixed, rung, basis), size
            )
            return basis, found & jnp.all(least * fixed._magnitude_along(basis) < 1)

        # A norm of 1/8 puts the first rung at one rounding.
        basis, rung, valid = regularise(need, attempt, fixed.dtype, 1 / 8, TOO_UNEVEN)
        inner = CholeskyFactor.of(
            gram(operator, rung, basis), jnp.ones_like(size), Need.DEFINITE
        )
        level, ridge = split(rung)
        return cls(level * size + ridge, valid, level, ridge, basis, inner)

    def whiten(self, rhs: Columns) -> Columns:
        return self.valid * self.inner.whiten(dense.matmul(self.basis, rhs))

    def solve(self, rhs: Columns) -> Columns:
        solved = self.inner.solve(dense.matmul(self.basis, rhs))
        return self.valid * dense.matmul(self.basis.T, solved)

    def logdet(self) -> Scalar:
        volume = jnp.sum(jnp.log(dense.diagonal(self.basis)))
        return self.valid * (self.inner.logdet() - 2 * volume)

    def inv_quad(self, rhs: Columns) -> Float[Array, " k"]:
        return self.valid * self.inner.inv_quad(dense.matmul(self.basis, rhs))

    def gram(self, rhs: Columns) -> Float[Array, "k k"]:
        return self.valid * self.inner.gram(dense.matmul(self.basis, rhs))

    def draw_inverse(self, key: PRNGKeyArray, count: int) -> Columns:
        draws = self.inner.draw_inverse(key, count)
        return self.valid * dense.matmul(self.basis.T, draws)


rules.square_roots.register(Operator)(SquareRootFactor.of)
