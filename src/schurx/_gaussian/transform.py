"""Linear maps, added noise, and the natural parameters."""

import jax.numpy as jnp
from jax.typing import DTypeLike

from .._core.algebra import add, congruence, guarded
from .._core.factor import Need, Scalar, Vector
from .._core.inputs import (
    MatrixLike,
    VectorLike,
    as_array,
    as_covariance,
    as_gaussian,
    as_operator,
    common_dtype,
    expect_shape,
    is_operator,
)
from .._core.operator import Operator
from .._core.refusal import checked, require, require_finite
from .._structures.dense import Dense
from .._structures.diagonal import Diagonal
from .._structures.inverse import invert

NoiseLike = MatrixLike
"""A variance, a vector of variances, or a covariance."""


def as_noise(noise: NoiseLike, dtype: DTypeLike, n: int) -> Operator:
    if is_operator(noise):
        return as_covariance(noise, "noise", dtype, n)
    values = as_array(noise, "noise", dtype)
    expect_shape(values.shape, (n,) * min(values.ndim, 2), "noise")
    return Dense(values).promised() if values.ndim == 2 else Diagonal(values, n, True)


def verified_noise(noise: Operator) -> Operator:
    """Noise is added to other variances, which would hide a negative one."""
    if not isinstance(noise, Diagonal | Dense):
        return noise
    variances = noise.variance() if isinstance(noise, Dense) else noise.values
    sound = (variances >= 0) & (variances < jnp.inf)
    return guarded(
        noise, require(sound, "`noise` has a negative or non-finite variance.")
    )


def add_noise(cov: MatrixLike, noise: NoiseLike) -> Operator:
    """`cov` plus a variance, a vector of variances or a covariance, structure kept.

    Examples:
        >>> import schurx as sx
        >>> sx.add_noise([[2, 1], [1, 2]], [0.5, 1]).as_matrix().tolist()
        [[2.5, 1.0], [1.0, 3.0]]
    """
    dtype = common_dtype(cov, noise)
    cov = as_covariance(cov, "cov", dtype)
    return _add_noise(cov, as_noise(noise, dtype, cov.shape[0]))


@checked
def _add_noise(cov: Operator, noise: Operator) -> Operator:
    return add(guarded(cov, _verify_variances(cov)), verified_noise(noise))


def _verify_variances(cov: Operator) -> Scalar | float:
    """Refuse negative variances, where reading them costs next to nothing."""
    stored = isinstance(cov, Dense | Diagonal)
    return require_finite(cov.variance(), "cov") if stored else 1.0


def cov_transform(J: MatrixLike, cov: MatrixLike) -> Operator:
    """`J cov Jᵀ`, the covariance of `J x`. `J` is m × n: an array or any operator.

    A dense `J` costs m products with `cov`, which is never densified. Matching
    structures stay structured, and a tall `J` gives a `LowRankUpdate`.

    Examples:
        >>> import schurx as sx
        >>> sx.cov_transform([[1, -1]], [[2, 1], [1, 2]]).as_matrix().tolist()
        [[2.0]]
    """
    dtype = common_dtype(J, cov)
    cov = as_covariance(cov, "cov", dtype)
    return _cov_transform(as_operator(J, "J", dtype, (None, cov.shape[0])), cov)


@checked
def _cov_transform(transform: Operator, cov: Operator) -> Operator:
    # The result is symmetrised, so a bad input has to be caught here.
    valid = cov.verify_symmetric() * _verify_variances(cov)
    if isinstance(transform, Dense):
        valid *= require_finite(transform.matrix, "J")
    result = congruence(transform, cov)
    return guarded(result, valid * _verify_variances(result))


def to_natural(loc: VectorLike, cov: MatrixLike) -> tuple[Vector, Operator]:
    """The natural parameters `(Λ loc, Λ)`, where `Λ = inv(cov)` is lazy.

    Independent evidence adds in this form: `Hᵀ R⁻¹ y` to the first, `Hᵀ R⁻¹ H` to Λ.

    Examples:
        >>> import schurx as sx
        >>> eta, precision = sx.to_natural([2], [[4]])
        >>> eta.tolist(), precision.as_matrix().tolist()
        ([0.5], [[0.25]])
    """
    return _swap_form(*as_gaussian(loc, cov, common_dtype(loc, cov)), "loc")


def to_expectation(eta: VectorLike, precision: MatrixLike) -> tuple[Vector, Operator]:
    """The mean and the lazy covariance, `(Λ⁻¹ eta, inv(Λ))`.

    Examples:
        >>> import schurx as sx
        >>> loc, cov = sx.to_expectation([0.5], [[0.25]])
        >>> loc.tolist(), sx.variance(cov).tolist()
        ([2.0], [4.0])
    """
    dtype = common_dtype(eta, precision)
    precision = as_covariance(precision, "precision", dtype)
    return _swap_form(
        as_array(eta, "eta", dtype, precision.shape[:1]), precision, "eta"
    )


@checked
def _swap_form(vector: Vector, matrix: Operator, name: str) -> tuple[Vector, Operator]:
    valid = require_finite(vector, name) * matrix.verify_symmetric()
    solved = matrix.factor(Need.DEFINITE).solve(vector[:, None])[:, 0]
    return valid * solved, invert(matrix).promised()
