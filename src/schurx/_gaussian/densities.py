"""Densities, divergences, variances and draws."""

import math
import operator
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._core import rules
from .._core.checked import checked
from .._core.factor import Factor, Need, Scalar, Vector
from .._core.general import factor_of, verified
from .._core.indices import as_mask
from .._core.inputs import (
    MatrixLike,
    Precise,
    VectorLike,
    as_covariance,
    as_data,
    as_gaussian,
    as_mean,
    batch_of,
    common_dtype,
)
from .._core.inverse import InverseFactor
from .._core.operator import Operator
from .._core.refusal import SINGULAR, about, require, require_finite
from .._core.restriction import masked
from .._core.rows import Rows
from .._core.variances import variances_of
from .evidence import LOG_2PI

MASK_GAPS = "Leave gaps out with `mask`."
DROP_GAPS = "Take the `marginal` of the entries that were seen."
NEEDED = (
    "An entry has an infinite variance given the others, since it alone determines a "
    "flat direction."
)


def _density(cov: Operator) -> tuple[Factor, Scalar | int]:
    """The factor that a density uses, and how many dimensions its support lacks."""
    with about("covariance"):
        factor = factor_of(cov, Need.DEFINITE, subspace=True)
    missing = factor.nullity()
    return factor, 0 if missing is None else missing


def log_prob(
    loc: VectorLike, cov: MatrixLike, x: VectorLike, *, mask: VectorLike | None = None
) -> Float[Array, "*batch"]:
    """`log N(x | loc, cov)`, from one factorisation. No jitter is added.

    Args:
        loc: The mean: a scalar or `(*batch, n)`.
        cov: A positive definite covariance, n × n.
        x: Points, `(*batch, n)`.
        mask: `(n,)`, true for the entries that count. The others may hold NaN.

    Examples:
        >>> import schurx as sx
        >>> round(float(sx.log_prob([0, 0], [[2, 1], [1, 2]], [1, 1])), 4)
        -2.7205
    """
    dtype = common_dtype(loc, cov, x)
    mean, cov = as_gaussian(loc, cov, dtype, batch=True)
    seen = as_mask(mask, "mask", cov.shape[0])
    points = as_data(x, "x", dtype, cov.shape[0], MASK_GAPS, seen.keep)
    return _log_prob(mean, cov, points, seen)


@checked
def _log_prob(loc: Precise, cov: Operator, points: Precise, mask: Rows) -> Array:
    batch, n = batch_of(loc, points, "x"), cov.shape[0]
    residual = mask.take(points.minus(loc).reshape(math.prod(batch), n).T)
    count = jnp.sum(mask.flags(), dtype=cov.dtype)
    # These only name the cause of an error: they must not spoil the whole batch.
    require_finite(loc.value, "loc")
    require_finite(residual, "x", MASK_GAPS)
    factor, missing = _density(masked(cov, mask))
    # Each point answers for itself: a NaN in one leaves the others right.
    distance = factor.inv_quad(residual) + 0 * jnp.sum(residual, axis=0)
    constant = factor.log_volume() + (count - missing) * LOG_2PI
    return -0.5 * (distance + constant).reshape(batch)


def leave_one_out(
    loc: VectorLike, cov: MatrixLike, y: VectorLike
) -> tuple[Float[Array, "*batch n"], Vector]:
    """The mean and variance of each entry of `y`, given all the others.

    With `P = cov⁻¹` they are `y − P (y − loc) / diag(P)` and `1 / diag(P)`, from one
    factorisation (Rasmussen and Williams 2006, section 5.4.2). Flat directions are
    estimated afresh without each entry.

    Args:
        loc: The mean: a scalar or `(*batch, n)`.
        cov: The positive definite covariance of `y`, noise included.
        y: The data, `(*batch, n)`. A batch shares its variances.

    Examples:
        >>> import schurx as sx
        >>> means, variances = sx.leave_one_out(0, [[2, 1], [1, 2]], [1, 3])
        >>> means.round(6).tolist(), variances.round(6).tolist()
        ([1.5, 0.5], [1.5, 1.5])
    """
    dtype = common_dtype(loc, cov, y)
    mean, cov = as_gaussian(loc, cov, dtype, batch=True)
    return _leave_one_out(mean, cov, as_data(y, "y", dtype, cov.shape[0], DROP_GAPS))


@checked
def _leave_one_out(loc: Precise, cov: Operator, y: Precise) -> tuple[Array, Vector]:
    batch, n = batch_of(loc, y, "y"), cov.shape[0]
    residual = y.minus(loc).reshape(math.prod(batch), n).T
    require_finite(loc.value, "loc")
    require_finite(residual, "y", DROP_GAPS)
    factor, missing = _density(cov)
    with about("covariance"):
        valid = require(missing == 0, SINGULAR)
        if isinstance(factor, InverseFactor):  # Its solves check nothing.
            valid *= verified(cov, Need.SEMIDEFINITE)
        precision = factor.inverse_diagonal()
        precision *= valid * require(precision > 0, NEEDED)
    # As in `log_prob`, the product with zero spreads a NaN over its own data set.
    surprise = factor.solve(residual).T / precision + 0 * residual.sum(0)[:, None]
    return y.value - surprise.reshape(*batch, n), 1 / precision


def entropy(cov: MatrixLike) -> Scalar:
    """`½ log det(2πe cov)`, in nats.

    Examples:
        >>> import schurx as sx
        >>> round(float(sx.entropy([[1]])), 4)
        1.4189
    """
    return _entropy(as_covariance(cov, "cov"))


@checked
def _entropy(cov: Operator) -> Scalar:
    factor, missing = _density(cov)
    return 0.5 * (factor.logdet() + (cov.shape[0] - missing) * (1 + LOG_2PI))


def dist_kl_divergence(
    p_loc: VectorLike, p_cov: MatrixLike, q_loc: VectorLike, q_cov: MatrixLike
) -> Scalar:
    """KL(p ‖ q) between two Gaussians with positive definite covariances.

    It is `½ [tr(Q⁻¹P) − n + δᵀQ⁻¹δ + log det Q − log det P]` with δ the gap between the
    means, and never negative. Matching structures cost about their factorisations.

    Examples:
        >>> import schurx as sx
        >>> print(sx.dist_kl_divergence([0], [[1]], [1], [[1]]))
        0.5
    """
    dtype = common_dtype(p_loc, p_cov, q_loc, q_cov)
    p_mean, p_cov = as_gaussian(p_loc, p_cov, dtype, "p_")
    q_cov = as_covariance(q_cov, "q_cov", dtype, p_cov.shape[0])
    q_mean = as_mean(q_loc, "q_loc", dtype, p_cov.shape[0])
    return _divergence(p_mean, p_cov, q_mean, q_cov)


@checked
def _divergence(p_loc: Precise, p: Operator, q_loc: Precise, q: Operator) -> Scalar:
    valid = require_finite(p_loc.value, "p_loc") * require_finite(q_loc.value, "q_loc")
    distance = _density(q)[0].inv_quad(p_loc.minus(q_loc)[:, None])[0]
    with about("covariance"):
        return valid * (rules.divergences(p, q) + 0.5 * distance)


def variance(cov: MatrixLike) -> Vector:
    """The marginal variances, `(n,)`, without forming `cov`. They are never negative.

    Examples:
        >>> import schurx as sx
        >>> sx.variance([[2, 1], [1, 3]]).tolist()
        [2.0, 3.0]
    """
    return _variance(as_covariance(cov, "cov"))


@checked
def _variance(cov: Operator) -> Vector:
    with about("covariance"):
        return variances_of(cov)


def sample(
    key: PRNGKeyArray, loc: VectorLike, cov: MatrixLike, shape: int | Sequence[int] = ()
) -> Float[Array, "*shape n"]:
    """Exact draws, `(*shape, *loc.shape)`, differentiable in `loc` and `cov`.

    `cov` may be singular. A lazy posterior is drawn from its prior and then updated
    (Matheron's rule), so it costs no more than the prior's structure does.

    Examples:
        >>> import jax, schurx as sx
        >>> sx.sample(jax.random.key(0), [0, 0], [[1, 1], [1, 1]], (5,)).shape
        (5, 2)
    """
    sizes = tuple(map(operator.index, np.atleast_1d(shape)))
    if min(sizes, default=0) < 0:
        raise ValueError(f"`shape` is {sizes}, but its sizes cannot be negative.")
    mean, cov = as_gaussian(loc, cov, common_dtype(loc, cov), batch=True)
    return _sample(key, mean.value, cov, sizes)


@checked
def _sample(key: PRNGKeyArray, loc: Vector, cov: Operator, shape: tuple) -> Array:
    valid = require_finite(loc, "loc")
    with about("covariance"):
        draws = cov.draw(key, math.prod(shape + loc.shape[:-1]))
    return valid * (loc + draws.T.reshape(*shape, *loc.shape))
