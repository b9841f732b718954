"""Conditioning from the blocks of a covariance, with no joint matrix."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core import general
from .._core.checked import checked
from .._core.diagonal import Diagonal
from .._core.directions import Directions
from .._core.factor import Columns, Factor, Need, Scalar, Vector, frozen
from .._core.flat import Flat, as_directions
from .._core.general import factor_of
from .._core.inputs import (
    MatrixLike,
    Precise,
    VectorLike,
    as_covariance,
    as_data,
    as_operator,
    common_dtype,
)
from .._core.low_rank import LowRankUpdate
from .._core.operator import Operator
from .._core.picker import Picker
from .._core.refusal import (
    Guard,
    about,
    guard_of,
    is_diagnosing,
    require,
    require_finite,
)
from .._core.rows import Rows
from .._core.stored import Stored
from .._core.trend import Trend
from .._core.variances import verified_variances
from .._numerics import effort, sizes
from .covariance_form import Data
from .evidence import Evidence
from .flat_form import estimate
from .schur import SchurComplement

AS_A_TREND = (
    "`K_ab` cannot hold the flat directions of `K_bb`. Give them as `trend=(F_a, F_b)`."
)

GAPS = "Leave the gaps out of it, and of the blocks."


def predict(
    K_aa: MatrixLike,
    K_ab: MatrixLike,
    K_bb: MatrixLike,
    residual: VectorLike,
    *,
    trend: tuple[MatrixLike, MatrixLike] | None = None,
) -> tuple[Float[Array, "*batch a"], Operator]:
    """`K_ab K_bb⁻¹ residual`, and the lazy covariance `K_aa − K_ab K_bb⁻¹ K_abᵀ`.

    This is `conditional` from blocks: b stands for the data and a for the new points.
    The mean costs one solve, and each variance another. They go in chunks, so blocks
    that are a `KernelOperator` take bounded memory for any number of points.

    Args:
        K_aa: The prior covariance of the new points, a × a.
        K_ab: Their covariance with the data, a × b.
        K_bb: That of the data, noise included. With `factorize(K_bb)`, no call
            factorises it again.
        residual: The data less their prior mean, `(*batch, b)`.
        trend: `(F_a, F_b)`, the k regressors at the new points and at the data. Their
            coefficients are flat: this is universal kriging.

    Examples:
        >>> import schurx as sx
        >>> mean, cov = sx.predict([[2]], [[1]], sx.factorize([[2]]), [1])
        >>> mean.round(6).tolist(), sx.variance(cov).round(6).tolist()
        ([0.5], [1.5])
    """
    if trend is not None and not (isinstance(trend, tuple | list) and len(trend) == 2):
        raise TypeError("`trend` needs to be a pair `(F_a, F_b)` of regressors.")
    dtype = common_dtype(K_aa, K_ab, K_bb, residual, *(trend or ()))
    top, bottom = as_covariance(K_aa, "K_aa", dtype), as_covariance(K_bb, "K_bb", dtype)
    (a, _), (b, _) = top.shape, bottom.shape
    regressors = None
    if trend is not None:
        new = as_directions(trend[0], "trend[0]", dtype, a)
        regressors = new, as_directions(trend[1], "trend[1]", dtype, b)
        if (k := new.columns.shape[1]) != (other := regressors[1].columns.shape[1]):
            raise ValueError(f"`trend[0]` has {k} columns, but `trend[1]` has {other}.")
    cross = as_operator(K_ab, "K_ab", dtype, (a, b))
    data = as_data(residual, "residual", dtype, b, GAPS)
    return _predict(top, cross, bottom, regressors, data)


@checked
def _predict(
    top: Operator,
    cross: Operator,
    bottom: Operator,
    regressors: tuple[Directions, Directions] | None,
    residual: Precise,
) -> tuple[Array, Operator]:
    *batch, b = residual.value.shape
    data = residual.value if residual.rest is None else residual.value + residual.rest
    data = data.reshape(math.prod(batch), b).T
    require_finite(data, "residual", GAPS)
    if is_diagnosing():
        general.require_finite_leaves(cross)
    valid: Guard = 1.0
    if isinstance(bottom, Flat):
        valid, bottom = require(~bottom.directions.reached(), AS_A_TREND), bottom.finite
    with about("covariance"):
        valid *= verified_variances(top)
        factor = factor_of(bottom, Need.SEMIDEFINITE)
    stored = None
    if bottom._stored is None and not sizes.is_tiny(b):
        stored = Stored.of(factor, bottom, not bottom._keeps_digits())

    def respond(columns: Data) -> tuple[Columns, Data]:
        weights = factor.solve(columns)
        return cross.matmul(weights), weights

    if regressors is None:
        (means, weights), detrended = respond(data), data
    else:
        for index, part in enumerate(regressors):
            valid *= require_finite(part.columns, f"trend[{index}]")
        trend = Trend.of(regressors[1])
        if effort.is_careful():
            trend = trend.refined(frozen(factor).solve)
        means, spread, flat, detrended, weights, _ = estimate(
            trend, regressors[0], data, respond
        )
    fits = _verify_fit(bottom, factor, detrended, weights, data)
    # Each data set of a batch answers for itself.
    means *= valid * fits * guard_of(means + 0 * data.sum(0), 0)
    valid = jnp.asarray(valid if batch else guard_of(means), top.dtype)
    cov: Operator = SchurComplement(top, cross, bottom, stored, valid)
    if regressors is not None:
        cov = Flat(LowRankUpdate(cov, spread), flat.rounded())
    return means.T.reshape(*batch, top.shape[0]), cov


def _verify_fit(
    cov: Operator, factor: Factor, detrended: Data, weights: Data, data: Data
) -> Guard:
    """For each data set, a guard against what only jitter could explain."""
    jitter, every = factor.added_jitter(), Rows(len(data))
    if jitter is None or effort.assumes(jitter == 0):
        return 1.0
    design, noise = Picker(every, cov.dtype), Diagonal(cov._noise())

    def one(misfit: Vector, weights: Vector, given: Vector) -> Scalar:
        evidence = Evidence(design, misfit, jnp.abs(given), noise, every)
        return jnp.asarray(evidence.verify_fit(factor, weights, cov.magnitude()))

    return jax.vmap(one, 1)(detrended, weights, data)
