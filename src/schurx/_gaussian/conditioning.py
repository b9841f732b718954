"""Conditionals and marginals of a joint distribution."""

from typing import cast

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._core.algebra import guarded
from .._core.checked import checked
from .._core.dense import Difference, is_dense
from .._core.factor import Need, Vector
from .._core.general import densified, verified
from .._core.indices import as_rows, complement
from .._core.inputs import (
    MatrixLike,
    VectorLike,
    as_array,
    as_covariance,
    as_data,
    as_gaussian,
    as_operator,
    common_dtype,
)
from .._core.inverse import Inverse, precision_factor
from .._core.operator import Operator
from .._core.picker import Picker
from .._core.refusal import (
    Guard,
    guard_of,
    is_diagnosing,
    require,
    require_finite,
    unless_cancelled,
)
from .._core.restriction import principal, submatrix
from .._core.rows import Rows
from .._core.variances import clip_variance, verified_variances
from .._numerics import dense, effort, roundoff, sizes
from .._numerics.batching import map_chunks
from .evidence import guarded_update
from .model import GAPS, Model, for_each_data_set
from .posterior import Posterior
from .precision_form import pin_and_drop
from .update import condition, verified_evidence, verified_prior


def conditional(
    loc: VectorLike, cov: MatrixLike, obs_idx: VectorLike, obs_values: VectorLike
) -> tuple[Float[Array, " a"], Operator]:
    """The mean and covariance of the other variables, given `x[obs_idx] = obs_values`.

    With b observed and a the rest in rising order, the mean is
    `μ_a + K_ab K_bb⁻¹ (y − μ_b)` and the covariance `K_aa − K_ab K_bb⁻¹ K_ba`. It is
    lazy: a dense `cov` costs O(b³ + ab) here and O(ab²) for `variance`. For `inv(Q)`
    it is `inv(Q_aa)`. `cov` may be singular if the values agree with it.

    Args:
        loc: The mean: a scalar or `(*batch, n)`.
        cov: The covariance, n × n.
        obs_idx: b distinct indices in any order, a slice, or a concrete boolean mask.
        obs_values: `(*batch, b)`. A batch gives a mean for each data set, from one
            factorisation, and one covariance.

    Examples:
        >>> import schurx as sx
        >>> mean, cov = sx.conditional([0, 0], [[2, 1], [1, 2]], [0], [0.9])
        >>> print(mean, sx.variance(cov))
        [0.45] [1.5]
    """
    dtype = common_dtype(loc, cov, obs_values)
    mean, cov = as_gaussian(loc, cov, dtype, batch=True)
    seen, valid = as_rows(obs_idx, "obs_idx", cov.shape[0], repeats=False)
    values = as_data(obs_values, "obs_values", dtype, len(seen), GAPS["obs_values"])
    design, everything = Picker(seen, dtype), Rows(len(seen))
    model = Model(mean, cov, design, values, None, everything, valid, "obs_values")
    return _conditional(model, complement(seen))


def _in_order(model: Model) -> Model:
    """A large block is gathered several times as fast by rising indices."""
    seen = cast(Picker, model.design).rows
    if sizes.is_small(len(seen)):
        return model
    order = Rows(len(seen), jnp.argsort(seen.indices()))
    design = Picker(order.within(seen), model.design.dtype)
    return model._replace(design=design, data=model.data.map(order.take))


@checked
def _conditional(model: Model, kept: Rows) -> tuple[Array, Operator]:
    return for_each_data_set(lambda one: _given_one_data_set(one, kept), model)


def _given_one_data_set(model: Model, kept: Rows) -> tuple[Array, Operator]:
    """`observe` with no noise, less the variables that were seen."""
    evidence, valid = verified_evidence(_in_order(model))
    prior, loc = model.cov, kept.take(model.loc.value)
    if isinstance(prior, Inverse) and prior.free is None:
        valid *= verified_prior(prior, evidence)
        shift, cov = pin_and_drop(prior, evidence, kept)
        return valid * (loc + shift), guarded(cov, valid)
    shift, whole = guarded_update(condition(prior, evidence), valid).posterior()
    cov = principal(whole, kept)
    if isinstance(whole, Posterior):
        cov = cov.replace(complete=whole.complete)
    elif isinstance(whole, Inverse) and whole.free is not None:
        free = Rows(len(kept), None, kept.take(whole.free.flags()))
        cov = whole.replace(precision=principal(whole.precision, kept), free=free)
    return loc + kept.take(shift), cov


def marginal(
    loc: VectorLike, cov: MatrixLike, idx: VectorLike
) -> tuple[Float[Array, " a"], Operator]:
    """The mean and covariance of `x[idx]`, in the order of `idx`.

    For `inv(Q)` the covariance is the inverse of `Q_aa − Q_ab Q_bb⁻¹ Q_ba`, at one
    solve for each index. Past 512 indices of a structured `Q` it stays a lazy view.

    Examples:
        >>> import schurx as sx
        >>> springs = [[1, -1, 0], [-1, 2, -1], [0, -1, 1]]
        >>> _, ends = sx.marginal([0, 0, 0], sx.inv(springs), [0, 2])
        >>> sx.inv(ends).as_matrix().round(6).tolist()
        [[0.5, -0.5], [-0.5, 0.5]]
    """
    mean, cov = as_gaussian(loc, cov, common_dtype(loc, cov), batch=True)
    kept, valid = as_rows(idx, "idx", cov.shape[0], repeats=False)
    eliminate = (
        isinstance(cov, Inverse)
        and cov.free is None
        and (sizes.is_worth_eliminating(len(kept)) or is_dense(cov.precision))
    )
    return _marginal(
        mean.value, cov, kept, complement(kept) if eliminate else None, valid
    )


@checked
def _marginal(
    loc: Vector, cov: Operator, kept: Rows, hidden: Rows | None, valid: Guard
) -> tuple[Array, Operator]:
    mean, n = kept.take(loc, loc.ndim - 1), kept.size
    valid *= require_finite(mean, "loc")
    if hidden is None:
        return valid * mean, guarded(principal(cov, kept), valid)
    assert isinstance(cov, Inverse)
    precision = cov.precision
    valid *= verified(cov, Need.SYMMETRIC)
    factor = precision_factor(principal(precision, hidden))
    back, magnitude = submatrix(precision, kept, hidden), precision.magnitude()

    def rows(index: Array) -> Array:
        """Some rows of `Q_ab Q_bb⁻¹ Q_ba`, each followed by the size of its terms."""
        response = factor.solve(precision.block(hidden, Rows(n, index)))
        size = jnp.sum(response.T**2 * hidden.take(magnitude), 1, keepdims=True)
        return jnp.concatenate([back.matmul(response).T, size], axis=1)

    found = map_chunks(rows, kept.indices(), n)
    schur = dense.symmetrize(precision.block(kept, kept) - found[:, :-1])
    terms = lax.stop_gradient(kept.take(magnitude) + found[:, -1])
    valid *= guard_of(schur) * unless_cancelled(dense.diagonal(schur), terms)
    # Every hidden node adds its round-off, which must not pass for an anchor.
    result = Difference(valid * schur, True, terms=terms)
    return valid * mean, cov.replace(precision=result)


def conditional_variance(
    base_diag: VectorLike,
    A: MatrixLike,
    S: MatrixLike | None = None,
    *,
    cross_cov: MatrixLike | None = None,
) -> Vector:
    """`base_diag + diag(A S Aᵀ) − diag(A cross_covᵀ)`, each term if it is given.

    These are the predictive variances of a sparse Gaussian process, in O(nm²).

    Args:
        base_diag: Prior variances, `(n,)`.
        A: The weights `K_xz K_zz⁻¹`, n × m.
        S: The covariance of the inducing values, m × m.
        cross_cov: `K_xz`, n × m.

    Examples:
        >>> import schurx as sx
        >>> sx.conditional_variance([2], [[0.5]], [[1]], cross_cov=[[1]]).tolist()
        [1.75]
    """
    dtype = common_dtype(base_diag, A, S, cross_cov)
    weights = as_operator(A, "A", dtype)
    n, m = weights.shape
    return _conditional_variance(
        as_array(base_diag, "base_diag", dtype, (n,)),
        weights,
        None if S is None else as_covariance(S, "S", dtype, m),
        None
        if cross_cov is None
        else as_operator(cross_cov, "cross_cov", dtype, (n, m)),
    )


@checked
def _conditional_variance(
    base: Vector, weights: Operator, cov: Operator | None, cross: Operator | None
) -> Vector:
    def clipped(variances: Vector, magnitude: Vector) -> Vector:
        hasty = effort.hurries() and effort.assumes(variances >= 0)
        return variances if hasty else clip_variance(variances, magnitude)

    rows = densified(weights)
    if is_diagnosing():
        require_finite(base, "base_diag")
        require_finite(rows, "A")
        if cross is not None:
            require_finite(densified(cross), "cross_cov")
    magnitude = roundoff.magnitude_of(base)
    total = clipped(base, magnitude)
    if cov is not None:
        added = dense.column_sums(rows.T * cov.matmul(rows.T))
        terms = jnp.sum(rows**2 * cov.magnitude(), axis=1)
        valid = verified(cov, Need.SYMMETRIC) * verified_variances(cov)
        total += valid * clipped(added, terms)
        magnitude += terms
    if cross is not None:
        removed = rows * densified(cross)
        total -= removed.sum(axis=1)
        magnitude += jnp.abs(removed).sum(1)
    valid = require(jnp.isfinite(total), "The variances overflow.")
    return valid * clipped(total, magnitude)
