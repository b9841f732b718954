"""The covariance of `A x` for a sparse A, such as a field between its nodes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._core import general, rules
from ..._core.algebra import Sum
from ..._core.diagonal import Diagonal
from ..._core.factor import Columns, Factor, Need, Scalar, Vector
from ..._core.flat import Flat
from ..._core.inverse import Inverse
from ..._core.operator import Operator
from ..._core.picker import Picker
from ..._core.products import Congruence, congruence
from ..._core.refusal import Guard, require, unless_cancelled
from ..._core.restriction import Masked, Submatrix
from ..._core.rows import Rows
from ..._gaussian.evidence import LOG_2PI, Evidence
from ..._gaussian.posterior import Posterior
from ..._numerics import roundoff, sizes
from .flatten import as_a_map, if_sparse, selection, sparse_product
from .indexing import add_at, opaque, take
from .latent import Latent, LatentPosterior
from .operator import Sparse, as_sparse
from .pattern import MOST_TERMS, pairs_within_rows
from .zero_sum import Intrinsic

FAINT = (
    "The noise is too small beside the field for its sparse precision to resolve, and "
    "there are too many readings for a dense factor. Raise the noise."
)


def holds_sparse(operator: Operator) -> bool:
    return isinstance(operator, Sparse) or any(map(holds_sparse, operator.children()))


def is_a_field(cov: Operator) -> bool:
    """Whether its entries come from a selected inversion."""
    if isinstance(cov, Inverse | Intrinsic):
        return holds_sparse(cov)
    if isinstance(cov, Posterior):
        flat = isinstance(cov.prior, Flat) and holds_sparse(cov.model.design)
        return flat or isinstance(cov, LatentPosterior) or is_a_field(cov.prior)
    return not isinstance(cov, Congruence) and any(map(is_a_field, cov.children()))


class Readout(Congruence):
    """Each variance takes the entries of `cov` between the few nodes of its row."""

    transform: Sparse

    def diagonal(self) -> Vector:
        matrix, m = self.transform, self.shape[0]
        long = np.diff(matrix.pattern.starts) > sizes.MOST_PAIRED
        left, right = pairs_within_rows(matrix.pattern, ~long)
        rows, cols = matrix.pattern.rows, matrix.pattern.cols
        terms = self.cov._pairs(cols[left], cols[right])  # type: ignore[arg-type]
        first, second, row = opaque((left, right, rows[left]))
        terms *= take(matrix.values, first) * take(matrix.values, second)
        variances = add_at(
            jnp.zeros(m, self.dtype), row, (1 + (first < second)) * terms
        )
        if not long.any():
            return variances
        some = Rows(m, np.flatnonzero(long))  # type: ignore[arg-type]
        part = sparse_product(selection(some, self.dtype), matrix, MOST_TERMS)
        return variances + some.spread(Congruence(part, self.cov).diagonal())

    def _is_cheaper_whole(self) -> bool:
        return True


@rules.congruences.register(Operator, Operator, priority=-20)
def _read_a_field(transform: Operator, cov: Operator) -> Operator | None:
    few = sizes.is_small_graph(min(transform.shape))
    if few or isinstance(transform, Picker) or not is_a_field(cov):
        return None
    matrix = as_a_map(transform)
    return matrix and Readout(matrix, cov)


class NoisyReadout(Sum):
    """`A cov Aᵀ + diag(noise)`, factorised through the posterior of such readings."""

    def masked(self, mask: Rows) -> Operator:
        return Masked(self, mask, 1.0, _ReadoutFactor.of, self.plan())

    def factor(self, need: Need) -> Factor:
        return _ReadoutFactor.of(Masked(self, Rows(self.shape[0])), need)

    def plan(self) -> str:
        return (
            f"the update by such readings, if their prior is sparse; {super().plan()}"
        )


@rules.sums.register(Readout, Diagonal)
def _add_noise(cov: Readout, noise: Diagonal) -> Operator:
    return NoisyReadout(cov, noise)


class _ReadoutFactor(Factor):
    """With W the inverse of the noise, its inverse is `W − W posterior W`."""

    posterior: Operator
    """Of what the rows read."""
    weight: Vector
    hidden: Vector
    log_determinant: Scalar

    @classmethod
    def of(cls, part: Masked, need: Need) -> Factor:
        read, noise = part.parent.children()
        assert isinstance(read, Readout)
        zeros = jnp.zeros(part.shape[0], part.dtype)
        values = jnp.where(part.keep, noise.diagonal(), 1)
        data = Evidence(read.transform, zeros, zeros, Diagonal(values), part.mask)
        model = None if need.allows_jitter else Latent.of(read.cov.promised(), data)
        if model is None or general.turns_dense(part):
            return general.dense_factor(part, need)
        valid = require(values > 0, FAINT) * general.verified(read.cov, Need.SYMMETRIC)
        found = model.update()
        posterior = congruence(read.transform, found.posterior()[1])
        logdet = -2 * found.log_evidence() - data.count * LOG_2PI
        weight, hidden = valid * part.keep / values, zeros + ~part.keep
        return cls(posterior, weight, hidden, valid * logdet)

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.weight.shape, self.weight.dtype)

    def solve(self, rhs: Columns) -> Columns:
        weight = self.weight[:, None]
        left = rhs - self.posterior.matmul(weight * rhs)
        before, after = (jnp.sum(weight * x**2, axis=0) for x in (rhs, left))
        # A NaN is that column's own.
        clear = _unless_lost(jnp.nan_to_num(after), jnp.nan_to_num(before))
        return clear * weight * left + self.hidden[:, None] * rhs

    def logdet(self) -> Scalar:
        return self.log_determinant

    def inverse_diagonal(self) -> Vector:
        left = 1 - self.weight * self.posterior.diagonal()
        # The variance is itself a sum that cancels by as much.
        return _unless_lost(left**2, 1) * self.weight * left + self.hidden


def _unless_lost(values: Vector, terms: Vector | float) -> Guard:
    values, terms = lax.stop_gradient((values, terms))
    least = roundoff.clearance(values.dtype) * terms
    return unless_cancelled(values, terms) * require(~(values < least), FAINT)


@rules.fixed_rows.register(Inverse)
def _fix_a_conditional(cov: Inverse, _: None) -> Operator | None:
    part = cov.precision
    if not isinstance(part, Submatrix) or not holds_sparse(part):
        return None
    matrix = if_sparse(lambda: as_sparse(part, MOST_TERMS))
    return matrix and cov.replace(precision=matrix)


@rules.fixed_rows.register(Submatrix)
def _fix_a_marginal(cov: Submatrix, _: None) -> Operator | None:
    if cov.other_columns is not None or not is_a_field(cov.parent):
        return None
    picker = if_sparse(lambda: selection(cov.rows, cov.dtype))
    return picker and Readout(picker, cov.parent)


@rules.congruences.register(Sparse, Readout)
def _read_again(transform: Sparse, cov: Readout) -> Operator | None:
    both = if_sparse(lambda: sparse_product(transform, cov.transform, MOST_TERMS))
    return both and congruence(both, cov.cov)
