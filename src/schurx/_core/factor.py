"""The interface of a factorisation, and what every one shares."""

import abc
import dataclasses
import enum
from collections.abc import Callable
from typing import TypeVar, overload

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._numerics import effort, roundoff
from .._numerics.batching import map_chunks, proven_or
from .._numerics.dense import matmul, symmetrize
from .._numerics.regularise import exceeds, least_jitter
from .._numerics.white import white_noise
from .module import Module
from .refusal import NOT_SEMIDEFINITE, SINGULAR, Guard, require

Columns = Float[Array, "n k"]
Vector = Float[Array, " n"]
Scalar = Float[Array, ""]

T = TypeVar("T")
Regularised = TypeVar("Regularised", bound="RegularisedFactor")


class Need(enum.Enum):
    """What a caller requires of a matrix. Whatever falls short is refused.

    A factor may refuse more: it can treat them all as `DEFINITE`.
    """

    INVERTIBLE = enum.auto()
    DEFINITE = enum.auto()
    SEMIDEFINITE = enum.auto()
    """A singular matrix gets the least jitter that clears round-off."""
    CORRECTABLE = enum.auto()
    """The same with more jitter, for a factor whose inverse will be subtracted from."""
    SYMMETRIC = enum.auto()
    """Asked only of `verify`."""

    @property
    def allows_jitter(self) -> bool:
        return self in (Need.SEMIDEFINITE, Need.CORRECTABLE)


class Factor(Module):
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

    def log_volume(self) -> Scalar:
        """What a density takes for `logdet`, which flat directions make infinite."""
        return self.logdet()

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

    def added_jitter(self) -> Vector | None:
        """What was added to the diagonal of a singular matrix to make it A."""
        return None

    def nullity(self) -> Scalar | None:
        """For a density on a subspace, the dimensions that it lacks."""
        return None

    def null_part(self, x: Columns) -> Columns:
        """For a density on a subspace, the part of `x` that is orthogonal to it."""
        return jnp.zeros_like(x)


class RegularisedFactor(Factor):
    """The factor of a matrix plus `diag(jitter)`, which is 0 unless it is singular."""

    jitter: Vector
    valid: Scalar

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.jitter.shape, self.jitter.dtype)

    def added_jitter(self) -> Vector:
        return self.jitter

    def white(self, key: PRNGKeyArray, count: int) -> Columns:
        return white_noise(key, (len(self.jitter), count), self.jitter.dtype)


def regularise(
    need: Need,
    attempt: Callable[[Scalar], tuple[T, Bool[Array, ""]]],
    dtype: jnp.dtype,
    norm: Scalar | float = 1.0,
    failure: str = NOT_SEMIDEFINITE,
) -> tuple[T, Scalar, Scalar]:
    """Factorise with the jitter that `need` allows: the factor, the level and a guard.

    `attempt(level)` factorises with that share of each variance added, and says whether
    the result is definite. Its round-off is that of `norm` variances. A level that is
    known to be zero is a NumPy scalar.
    """
    if not need.allows_jitter or effort.hurries() or effort.is_provisional(dtype):
        level = jnp.zeros((), dtype)
        frozen, found = attempt(np.zeros((), dtype))  # type: ignore[arg-type]
    else:
        # The first rung is twice `least_eigenvalue`, so that a singular matrix passes.
        first = 8 * roundoff.epsilon(dtype) * jnp.asarray(norm, dtype)
        if need is Need.CORRECTABLE:
            # A correction cancels terms of size 1 / level, and the level is a bias.
            eps = roundoff.arithmetic_epsilon(dtype)
            least = jnp.maximum(eps ** (2 / 3), 1024 * eps * jnp.asarray(norm, dtype))
            first = jnp.maximum(first, least)
        frozen, level, found = least_jitter(attempt, first)
    valid = require(found, failure if need.allows_jitter else SINGULAR)
    return frozen, level, valid.astype(dtype)


def without_jitter(factor: Factor) -> Factor:
    """The factor as one of a definite matrix, refusing if its jitter does any work."""
    jitter = factor.added_jitter()
    if jitter is None or effort.assumes(jitter == 0):
        return factor
    jitter, fixed = lax.stop_gradient(jitter), frozen(factor)
    # Beside a matrix 50 times its size, the jitter moves a variance by 2% at most.
    idle = proven_or(jnp.all(jitter == 0), lambda: exceeds(fixed.solve, jitter, 50))
    return spoiled(factor, require(idle, SINGULAR))


@overload
def spoiled(factor: Regularised, valid: Guard) -> Regularised: ...
@overload
def spoiled(factor: Factor, valid: Guard) -> Factor: ...
def spoiled(factor: Factor, valid: Guard) -> Factor:
    """The factor, with NaN for results if `valid` is NaN."""
    if isinstance(factor, RegularisedFactor):
        return dataclasses.replace(factor, valid=factor.valid * valid)
    return ScaledFactor(factor, jnp.asarray(valid, factor.diagonal_like.dtype))


def frozen(tree: T) -> T:
    """An operator or a factor with no derivative. Some leaves may be functions."""
    arrays, rest = eqx.partition(tree, eqx.is_array)
    return eqx.combine(lax.stop_gradient(arrays), rest)


class ScaledFactor(Factor):
    parent: Factor
    scalar: Scalar

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.parent.diagonal_like

    def solve(self, rhs: Columns) -> Columns:
        return self.parent.solve(rhs) / self.scalar

    def logdet(self) -> Scalar:
        growth = self.diagonal_like.size * jnp.log(abs(self.scalar))
        return self.parent.logdet() + growth

    def inverse_diagonal(self) -> Vector:
        return self.parent.inverse_diagonal() / self.scalar

    def draw_inverse(self, key: PRNGKeyArray, count: int) -> Columns | None:
        draws = self.parent.draw_inverse(key, count)
        return None if draws is None else draws / jnp.sqrt(self.scalar)

    def added_jitter(self) -> Vector | None:
        jitter = self.parent.added_jitter()
        return None if jitter is None else self.scalar * jitter


def implicit_solve(
    product: Callable[[Columns], Columns],
    solve: Callable[[Columns], Columns],
    rhs: Columns,
) -> Columns:
    """Solve a symmetric system, differentiating `product` and never `solve`."""
    return lax.custom_linear_solve(product, rhs, lambda _, b: solve(b), symmetric=True)
