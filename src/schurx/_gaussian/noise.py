"""Noise as callers give it: a variance, a vector of variances, or a covariance."""

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from .._core.dense import Dense
from .._core.diagonal import Diagonal
from .._core.factor import Need
from .._core.general import verified
from .._core.inputs import (
    MatrixLike,
    as_array,
    as_covariance,
    expect_shape,
    is_operator,
    real_array,
)
from .._core.operator import Operator
from .._core.refusal import Guard, about, is_traced, require
from .._core.rows import Rows
from .._core.variances import verified_variances

NoiseLike = MatrixLike

NEGATIVE_NOISE = "`noise` has a negative or non-finite variance."


def as_noise(noise: NoiseLike, dtype: DTypeLike, n: int) -> tuple[Operator, int]:
    """Its covariance, and how many of its rows are known before tracing to be exact."""
    given: Array | np.ndarray | None
    if is_operator(noise):
        cov = as_covariance(noise, "noise", dtype, n)
        given = cov.values if isinstance(cov, Diagonal) else None
    else:
        given = real_array(noise, "noise")
        values = as_array(noise, "noise", dtype)
        expect_shape(values.shape, (n,) * min(values.ndim, 2), "noise")
        cov = Dense(values, True) if values.ndim == 2 else Diagonal(values, n, True)
    if not isinstance(cov, Diagonal) or is_traced(given):
        return cov, 0
    return cov, int(np.count_nonzero(np.broadcast_to(np.asarray(given) == 0, n)))


def verified_noise(noise: Operator, rows: Rows | None) -> Guard:
    """Refuse what a sum would hide: in `rows`, or in the variances alone if None."""
    if isinstance(noise, Diagonal):
        return require((noise.values >= 0) & (noise.values < np.inf), NEGATIVE_NOISE)
    with about("noise"):
        if rows is None:
            return verified_variances(noise)
        return verified(noise, Need.SEMIDEFINITE, rows)
