"""The Schur complement of given blocks: as a low rank, or never formed."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._core import general
from .._core.checked import checked
from .._core.dense import is_dense
from .._core.dense_factor import CholeskyFactor
from .._core.factor import Columns, Factor, Need, Scalar, Vector
from .._core.general import dense_root, densified, factor_of, verified
from .._core.inputs import MatrixLike, as_covariance, as_operator, common_dtype
from .._core.low_rank import LowRankUpdate
from .._core.operator import Operator
from .._core.refusal import (
    Guard,
    about,
    as_guard,
    require,
    require_finite,
    unless_cancelled,
)
from .._core.restriction import principal, submatrix
from .._core.rows import Rows
from .._core.stored import Stored
from .._core.variances import floored_variance
from .._numerics import dense, effort, roundoff
from .._numerics.batching import map_chunks
from .covariance_form import Data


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
    columns = densified(cross).T
    valid = require_finite(columns, "K_ab")
    if is_dense(bottom) or b <= a:
        factor = factor_of(bottom, Need.SEMIDEFINITE) if bottom._stored else None
        if not isinstance(factor, CholeskyFactor):
            factor = dense_root(bottom)
        whitened = factor.whiten(columns)
        if_singular = top.diagonal() - jnp.sum(whitened**2, axis=0)
        fits = if_singular >= -roundoff.leeway(top.dtype) * top.magnitude()
        valid *= require(
            fits | jnp.all(factor.jitter == 0),
            "`K_ab` reaches outside the range of a singular `K_bb`.",
        )
        return whitened.T, jnp.full(b, -valid, cross.dtype)
    # The rank is at most a, so a large structured block leaves no b × b trace.
    explained = factor_of(bottom, Need.SEMIDEFINITE).gram(columns)
    return jnp.eye(a, dtype=cross.dtype), -valid * explained


class SchurComplement(Operator):
    """`top − cross bottom⁻¹ crossᵀ`, never formed."""

    top: Operator
    cross: Operator
    bottom: Operator
    stored: Stored | None
    """The factor of `bottom`, unless that holds its own or is quick to factorise."""
    valid: Scalar
    _plain = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.top.shape

    @property
    def dtype(self) -> np.dtype:
        return self.top.dtype

    @property
    def semidefinite(self) -> bool:
        return True

    def _factor(self) -> Factor:
        def factorise() -> Factor:
            if self.stored is not None:
                return self.stored.restore(self.bottom, lambda: densified(self.bottom))
            with about("covariance"):
                return factor_of(self.bottom, Need.SEMIDEFINITE)

        return effort.once((self.bottom, self.stored), factorise)

    def _guarded(self, valid: Guard) -> Operator:
        return self.replace(valid=self.valid * valid)

    def _with_data(self, variables: Rows) -> Data:
        return self.cross.block(variables, Rows(self.cross.shape[1])).T

    def _unless_cancelled(self, variances: Vector, variables: Rows) -> Guard:
        terms, b = variables.take(self.magnitude()), self.cross.shape[1]
        refinable = general.is_refinable(self.bottom)
        return as_guard(self.valid) * unless_cancelled(variances, terms, b, refinable)

    def transpose(self) -> Operator:
        return self

    def matmul(self, x: Columns) -> Columns:
        weights = self._factor().solve(self.cross.transpose().matmul(x))
        return as_guard(self.valid) * (self.top.matmul(x) - self.cross.matmul(weights))

    def diagonal(self) -> Vector:
        factor, (a, b) = self._factor(), self.cross.shape

        def explained(index: Array) -> Vector:
            some = Rows(a, None if len(index) == a else index)
            return factor.inv_quad(self._with_data(some))

        found = self.top.diagonal() - map_chunks(explained, jnp.arange(a), b)
        with about("covariance"):
            floored = floored_variance(found, lax.stop_gradient(self.magnitude()))
        return self._unless_cancelled(found, Rows(a)) * floored

    def magnitude(self) -> Vector:
        return self.top.magnitude()

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        if len(rows) < len(columns):
            return self.block(columns, rows).T
        own, pull = self.top.block(rows, columns), self._with_data(columns)
        if rows is not columns:
            some = submatrix(self.cross, rows, Rows(len(pull)))
            return as_guard(self.valid) * (
                own - some.matmul(self._factor().solve(pull))
            )
        block = dense.symmetrize(own) - self._factor().gram(pull)
        return self._unless_cancelled(dense.diagonal(block), rows) * block

    def submatrix(self, rows: Rows, columns: Rows) -> Operator | None:
        if rows is not columns:
            return None
        cross = submatrix(self.cross, rows, Rows(self.cross.shape[1]))
        return self.replace(top=principal(self.top, rows), cross=cross)

    def verify(self, need: Need, rows: Rows) -> Guard:
        valid = as_guard(self.valid) * verified(self.top, Need.SYMMETRIC, rows)
        return valid * general.verdict(
            need, True, lambda: general.block_is_semidefinite(self, rows)
        )

    def plan(self) -> str:
        return (
            f"lazy: products and variances use the factor of the data "
            f"({self.bottom.plan()}); solves and draws are a {super().plan()}"
        )

    def _subtracts(self) -> bool:
        return True

    def _has_cheap_diagonal(self) -> bool:
        return False
