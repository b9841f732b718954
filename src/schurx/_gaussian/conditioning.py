"""Conditionals, marginals and the Schur complement."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._core import rules
from .._core.algebra import Picker, guarded
from .._core.dense_factor import CholeskyFactor, symmetric_factor
from .._core.evidence import Evidence
from .._core.factor import Need, Scalar, Vector
from .._core.inputs import (
    MatrixLike,
    VectorLike,
    as_array,
    as_covariance,
    as_gaussian,
    as_operator,
    as_selection,
    common_dtype,
    complement,
)
from .._core.operator import Operator, clip_variance
from .._core.refusal import checked, require, require_finite
from .._core.restriction import principal, submatrix
from .._core.selection import Selection
from .._numerics import dense, roundoff, scalars
from .._numerics.batching import map_chunks, rarely, specialized
from .._structures.dense import Dense
from .._structures.factorized import Factorized, unwrapped
from .._structures.inverse import Inverse
from .._structures.low_rank import LowRankUpdate
from .._structures.posterior import Formed, Posterior, posterior_of


def conditional(
    loc: VectorLike, cov: MatrixLike, obs_idx: VectorLike, obs_values: VectorLike
) -> tuple[Float[Array, " a"], Operator]:
    """The mean and covariance of the other variables, given `x[obs_idx] = obs_values`.

    With b observed and a the rest in rising order, the mean is
    `μ_a + K_ab K_bb⁻¹ (y − μ_b)` and the covariance `K_aa − K_ab K_bb⁻¹ K_ba`. It is
    lazy: a dense `cov` costs O(b³ + ab) here and O(ab²) for `variance`. For `inv(Q)`
    it is `inv(Q_aa)`. `cov` may be singular if the values agree with it.

    Args:
        loc: The mean, `(n,)`.
        cov: The covariance, n × n.
        obs_idx: Distinct indices in any order, or a concrete boolean mask.
        obs_values: One value for each index.

    Examples:
        >>> import schurx as sx
        >>> mean, cov = sx.conditional([0, 0], [[2, 1], [1, 2]], [0], [0.9])
        >>> print(mean, sx.variance(cov))
        [0.45] [1.5]
    """
    dtype = common_dtype(loc, cov, obs_values)
    loc, cov = as_gaussian(loc, cov, dtype)
    seen, valid = as_selection(obs_idx, "obs_idx", len(loc), repeats=False)
    values = as_array(obs_values, "obs_values", dtype, (len(seen),))
    return _conditional(loc, cov, seen, complement(seen), values, valid)


@checked
def _conditional(
    loc: Vector,
    cov: Operator,
    seen: Selection,
    free: Selection,
    values: Array,
    valid: Scalar | float,
) -> tuple[Array, Operator]:
    cov = unwrapped(cov)
    if not isinstance(cov, Dense) or not 0 < len(seen) < len(loc) <= dense.SMALL:
        return _lazy_conditional(loc, cov, seen, free, values, valid)
    small = specialized(_small, member=_small_in_batch)
    mean, block = small(loc, cov, seen, free, values)
    return valid * mean, Formed(valid * block.matrix, block.terms, True)


def _small(
    loc: Vector, cov: Dense, seen: Selection, free: Selection, values: Array
) -> tuple[Array, Formed]:
    """A small covariance is less to hold than the parts of its lazy form."""
    mean, lazy = _lazy_conditional(loc, cov, seen, free, values, 1.0)
    assert isinstance(lazy, Posterior)
    block = lazy.formed(Selection(None, len(free)))
    return mean, Formed(lazy.scale * block.matrix, block.terms, True)


def _small_in_batch(
    loc: Vector, cov: Dense, seen: Selection, free: Selection, values: Array
) -> tuple[Array, Formed]:
    if cov.terms is not None:
        return _small(loc, cov, seen, free, values)
    order = jnp.concatenate([seen.indices(), free.indices()])
    mean, block, terms, healthy = scalars.condition(loc, cov.matrix, order, values)
    quick = mean, Formed(block, terms, True)
    return rarely(~healthy, lambda: _small(loc, cov, seen, free, values), lambda: quick)


def _lazy_conditional(
    loc: Vector,
    cov: Operator,
    seen: Selection,
    free: Selection,
    values: Array,
    valid: Scalar | float,
) -> tuple[Array, Operator]:
    valid *= require_finite(values, "obs_values", "For gaps, use `impute`.")
    valid *= require_finite(loc, "loc")
    expected = seen.take(loc)
    residual = values - expected
    size = jnp.abs(values) + jnp.abs(expected)
    evidence = Evidence(Picker(seen, cov.dtype), residual, size, None)
    if isinstance(cov, Inverse) and cov.free is None:
        valid *= cov.precision.verify_symmetric(seen)
        pull = submatrix(cov.precision, free, seen).matmul(residual[:, None])
        cov = Inverse(principal(cov.precision, free), None, True)
        shift = -cov.matmul(pull)[:, 0]
    elif isinstance(cov, Dense):
        shift, cov = posterior_of(cov, evidence, free)
    else:
        shift, cov = rules.updates(cov, evidence).posterior()
        shift, whole, cov = free.take(shift), cov, principal(cov, free)
        if isinstance(whole, Posterior):
            cov = dataclasses.replace(whole, keep=free, complete=True)
    return valid * (free.take(loc) + shift), guarded(cov, valid)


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
    loc, cov = as_gaussian(loc, cov, common_dtype(loc, cov))
    kept, valid = as_selection(idx, "idx", len(loc), repeats=False)
    eliminate = (
        isinstance(cov, Inverse)
        and cov.free is None
        and (len(kept) <= 512 or isinstance(cov.precision, Dense))
    )
    return _marginal(loc, cov, kept, complement(kept) if eliminate else None, valid)


@checked
def _marginal(
    loc: Vector,
    cov: Operator,
    kept: Selection,
    hidden: Selection | None,
    valid: Scalar | float,
) -> tuple[Array, Operator]:
    valid *= require_finite(kept.take(loc), "loc")
    mean = valid * kept.take(loc)
    if hidden is None:
        return mean, guarded(principal(cov, kept), valid)
    assert isinstance(cov, Inverse)
    precision = cov.precision
    valid *= precision.verify_symmetric(kept)
    factor = principal(precision, hidden).factor(Need.DEFINITE)
    back, magnitude = submatrix(precision, kept, hidden), precision.magnitude()

    def rows(index: Array) -> Array:
        """Some rows of `Q_ab Q_bb⁻¹ Q_ba`, each followed by the size of its terms."""
        response = factor.solve(precision.block(hidden, Selection(index, len(loc))))
        # Every hidden node adds its round-off, which must not pass for an anchor.
        size = jnp.sum(response.T**2 * hidden.take(magnitude), 1, keepdims=True)
        return jnp.concatenate([back.matmul(response).T, size], axis=1)

    found = map_chunks(rows, kept.indices(), len(loc))
    schur = precision.block(kept, kept) - found[:, :-1]
    terms = kept.take(magnitude) + found[:, -1]
    schur = Dense(valid * dense.symmetrize(schur), lax.stop_gradient(terms), True)
    return mean, Inverse(schur, None, True)


def schur_complement(
    K_aa: MatrixLike, K_ab: MatrixLike, K_bb: MatrixLike
) -> LowRankUpdate:
    """`K_aa − K_ab K_bb⁻¹ K_abᵀ`, as a `LowRankUpdate` over `K_aa`.

    It costs one factorisation of `K_bb` and a solves with it. `K_bb` is positive
    semidefinite, and `K_aa` keeps its structure.

    Examples:
        >>> import schurx as sx
        >>> sx.schur_complement([[2]], [[1]], [[2]]).as_matrix().round(6).tolist()
        [[1.5]]
    """
    dtype = common_dtype(K_aa, K_ab, K_bb)
    top, bottom = as_covariance(K_aa, "K_aa", dtype), as_covariance(K_bb, "K_bb", dtype)
    cross = as_operator(K_ab, "K_ab", dtype, (top.shape[0], bottom.shape[0]))
    return LowRankUpdate(top, *_schur_term(top, cross, bottom))


@checked
def _schur_term(
    top: Operator, cross: Operator, bottom: Operator
) -> tuple[Array, Array]:
    a, b = cross.shape
    columns = cross.densified().T
    valid = require_finite(columns, "K_ab")
    if isinstance(unwrapped(bottom), Dense) or b <= a:
        factor = bottom.stored if isinstance(bottom, Factorized) else None
        if not isinstance(factor, CholeskyFactor):
            matrix, magnitude = bottom.densified(), bottom.magnitude()
            factor = symmetric_factor(matrix, magnitude, Need.SEMIDEFINITE)
        whitened = factor.whiten(columns)
        if_singular = top.diagonal() - jnp.sum(whitened**2, axis=0)
        fits = if_singular >= -roundoff.leeway(top.dtype) * top.magnitude()
        valid *= require(
            fits | jnp.all(factor.jitter == 0),
            "`K_ab` reaches outside the range of a singular `K_bb`.",
        )
        return whitened.T, jnp.full(b, -valid, cross.dtype)
    # The rank is at most a, so a large structured block leaves no b × b trace.
    explained = bottom.factor(Need.SEMIDEFINITE).gram(columns)
    return jnp.eye(a, dtype=cross.dtype), -valid * explained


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
    rows = weights.densified()
    magnitude = roundoff.magnitude_of(base)
    total = clip_variance(base, magnitude)
    if cov is not None:
        added = jnp.sum(rows * cov.matmul(rows.T).T, axis=1)
        terms = jnp.sum(rows**2 * cov.magnitude(), axis=1)
        valid = cov.verify_symmetric() * require_finite(cov.variance(), "S")
        total, magnitude = (
            total + valid * clip_variance(added, terms),
            magnitude + terms,
        )
    if cross is not None:
        removed = rows * cross.densified()
        total, magnitude = (
            total - removed.sum(axis=1),
            magnitude + jnp.abs(removed).sum(1),
        )
    return clip_variance(total, magnitude)
