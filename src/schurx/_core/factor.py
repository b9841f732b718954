"""The interface of a factorisation."""

import abc
import enum
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._numerics.batching import map_chunks
from .._numerics.dense import matmul, symmetrize

Columns = Float[Array, "n k"]
Vector = Float[Array, " n"]
Scalar = Float[Array, ""]

NOT_SYMMETRIC = "The matrix is not symmetric, or it holds NaN or infinity."
NOT_SEMIDEFINITE = (
    "The covariance is not positive semidefinite. If it is the `.as_matrix()` of a "
    "posterior, pass the operator itself, which knows the size of its round-off."
)
NOT_DEFINITE = (
    "The matrix is singular or indefinite, and this call needs it positive definite. "
    "A singular covariance has no density: use `add_noise`. A singular precision "
    "means the field is not anchored: pin or observe a node in each connected "
    "component, give it a `ground`, or use `intrinsic`. In float32, round-off alone "
    "can make a matrix singular: try float64."
)
CONTRADICTION = (
    "The observations contradict each other or a singular covariance. If they are "
    "inexact, give them noise with `observe(..., noise=...)` or `add_noise`. Noise "
    "near round-off counts as none: raise it, or use float64. In float32, `loc` "
    "must also be near the data."
)


class Need(enum.Enum):
    """What a caller requires of a matrix. A factor refuses whatever falls short.

    A structure may refuse more: it can treat all three as `DEFINITE`.
    """

    INVERTIBLE = enum.auto()
    DEFINITE = enum.auto()
    SEMIDEFINITE = enum.auto()


class Factor(eqx.Module):
    """A factorised n × n matrix A. It owns the derivatives of what it returns.

    A subclass gives `diagonal_like`, `solve` and `logdet`. The rest have defaults.
    """

    @property
    @abc.abstractmethod
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        """The shape `(n,)` and the dtype."""

    @abc.abstractmethod
    def solve(self, rhs: Columns) -> Columns:
        """`A⁻¹ rhs`."""

    @abc.abstractmethod
    def logdet(self) -> Scalar:
        """`log |det A|`."""

    def inv_quad(self, rhs: Columns) -> Float[Array, " k"]:
        """`diag(rhsᵀ A⁻¹ rhs)`."""
        return jnp.sum(rhs * self.solve(rhs), axis=0)

    def gram(self, rhs: Columns) -> Float[Array, "k k"]:
        """`rhsᵀ A⁻¹ rhs`."""
        return symmetrize(matmul(rhs.T, self.solve(rhs)))

    def inverse_diagonal(self) -> Vector:
        """`diag(A⁻¹)`. The default takes n solves."""
        (n,), dtype = self.diagonal_like.shape, self.diagonal_like.dtype
        return map_chunks(
            lambda index: self.inv_quad(jax.nn.one_hot(index, n, dtype=dtype, axis=0)),
            jnp.arange(n),
            n,
        )

    def draw(self, key: PRNGKeyArray, count: int) -> Columns | None:
        """Columns drawn from N(0, A), or None to leave that to the operator."""
        return None

    def draw_inverse(self, key: PRNGKeyArray, count: int) -> Columns | None:
        """Columns drawn from N(0, A⁻¹), or None to solve against draws of N(0, A)."""
        return None

    def verify_fit(self, rhs: Vector, solution: Vector, size: Vector) -> Scalar | float:
        """Refuse data outside the range of a singular A. See `is_consistent`."""
        return 1.0

    def definite(self) -> "Factor":
        """This factor, refusing if it was made for `SEMIDEFINITE` and A is singular."""
        return self


def implicit_solve(
    product: Callable[[Columns], Columns],
    solve: Callable[[Columns], Columns],
    rhs: Columns,
) -> Columns:
    """Solve a symmetric system, differentiating `product` and never `solve`."""
    return lax.custom_linear_solve(product, rhs, lambda _, b: solve(b), symmetric=True)
