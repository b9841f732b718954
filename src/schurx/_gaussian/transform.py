"""Linear maps, added noise, and the natural parameters."""

from .._core.algebra import add, guarded
from .._core.checked import checked
from .._core.dense import Dense, is_dense
from .._core.diagonal import Diagonal
from .._core.factor import Need, Vector
from .._core.flat import Flat
from .._core.foreign import formed_if_short
from .._core.general import densified, factor_of, promise, verified
from .._core.inputs import (
    MatrixLike,
    VectorLike,
    as_array,
    as_covariance,
    as_gaussian,
    common_dtype,
)
from .._core.inverse import invert
from .._core.low_rank import LowRankUpdate
from .._core.operator import Operator
from .._core.products import Congruence, congruence
from .._core.refusal import PRECISION, Guard, about, require_finite
from .._core.unrounded import as_map
from .._core.variances import verified_variances
from .._numerics import dense, effort, sizes
from .model import suited_to
from .noise import NoiseLike, as_noise, verified_noise
from .posterior import Posterior
from .written_out import written_out

Kept = Dense | Diagonal | Posterior
"""The covariances that a dense map holds as they are. Others are written out."""


def add_noise(cov: MatrixLike, noise: NoiseLike) -> Operator:
    """`cov` plus a variance, a vector of variances or a covariance, structure kept.

    Examples:
        >>> import schurx as sx
        >>> sx.add_noise([[2, 1], [1, 2]], [0.5, 1]).as_matrix().tolist()
        [[2.5, 1.0], [1.0, 3.0]]
    """
    dtype = common_dtype(cov, noise)
    cov = as_covariance(cov, "cov", dtype)
    return _add_noise(cov, as_noise(noise, dtype, cov.shape[0])[0])[1]


@checked
def _add_noise(cov: Operator, noise: Operator) -> tuple[Guard, Operator]:
    with about("covariance"):
        valid = verified_variances(cov) * verified_noise(noise, None)
    return valid, add(cov, guarded(noise, valid))


def cov_transform(J: MatrixLike, cov: MatrixLike) -> Operator:
    """`J cov Jᵀ`, the covariance of `J x`. `J` is m × n: an array or any operator.

    A dense `J` costs m products with `cov`, which is never densified. Matching
    structures stay structured, and a tall `J` gives a `LowRankUpdate`. With a sparse
    `J` and a sparse precision, all the variances cost one selected inversion.

    Examples:
        >>> import schurx as sx
        >>> sx.cov_transform([[1, -1]], [[2, 1], [1, 2]]).as_matrix().tolist()
        [[2.0]]
    """
    dtype = common_dtype(J, cov)
    cov = as_covariance(cov, "cov", dtype)
    transform = as_map(J, "J", dtype, cov.shape[0], isinstance(cov, Flat))
    return _cov_transform(transform, suited_to(transform, cov))


@checked
def _cov_transform(transform: Operator, cov: Operator) -> Operator:
    transform = formed_if_short(transform, cov)
    if isinstance(cov, Flat):  # Its rule would skip what follows for the finite part.
        finite = _cov_transform(transform, cov.finite)
        return Flat(finite, cov.directions.through(transform).unrounded())
    if isinstance(cov, Dense):  # Its checks cost more than its products.
        effort.hurries()
    with about("covariance"):
        # The result is symmetrised, so a bad input has to be caught here.
        valid = verified(cov, Need.SYMMETRIC) * verified_variances(cov)
        if isinstance(transform, Dense):
            valid *= require_finite(transform.matrix, "J")
        tall = sizes.is_tall_map(*transform.shape)
        if not isinstance(transform, Dense) or isinstance(cov, LowRankUpdate) or tall:
            result = congruence(transform, cov)
            return guarded(result, valid * verified_variances(result))
        matrix = valid * transform.matrix
        if sizes.is_wide_map(*matrix.shape) or not (
            is_dense(cov) or isinstance(cov, Kept)
        ):
            return written_out(Congruence(Dense(matrix), cov))
        # A filter's prediction keeps its parts, so no process noise is rounded away.
        if not isinstance(cov, Kept):
            parts = written_out(cov)
            matrix, cov = dense.matmul(matrix, densified(parts.transform)), parts.cov
        return Congruence(Dense(matrix), cov)


def to_natural(loc: VectorLike, cov: MatrixLike) -> tuple[Vector, Operator]:
    """The natural parameters `(Λ loc, Λ)`, where `Λ = inv(cov)` is lazy.

    Independent evidence adds in this form: `Hᵀ R⁻¹ y` to the first, `Hᵀ R⁻¹ H` to Λ.

    Examples:
        >>> import schurx as sx
        >>> eta, precision = sx.to_natural([2], [[4]])
        >>> eta.tolist(), precision.as_matrix().tolist()
        ([0.5], [[0.25]])
    """
    mean, cov = as_gaussian(loc, cov, common_dtype(loc, cov))
    return _swap_form(mean.value, cov, "loc")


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
    with about(PRECISION if name == "eta" else "covariance"):
        valid = require_finite(vector, name) * verified(matrix, Need.SYMMETRIC)
        solved = factor_of(matrix, Need.DEFINITE).solve(vector[:, None])[:, 0]
    return valid * solved, promise(invert(matrix))
