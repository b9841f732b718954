"""The rules that stay sparse: sums, products, congruences and traces."""

import jax.numpy as jnp
import numpy as np

from ..._core import rules
from ..._core.algebra import add
from ..._core.dense import Dense
from ..._core.diagonal import Diagonal
from ..._core.factor import Need, Scalar, Vector
from ..._core.general import densified, factor_of, verified
from ..._core.operator import Operator
from ..._core.products import congruence
from ..._core.refusal import is_within_limit, refuse_large_dense, require
from ..._core.restriction import masked
from ..._core.rows import Rows
from ..._numerics import effort, sizes
from ..._numerics.effort import Effort
from .factor import SparseFactor
from .indexing import opaque, take
from .operator import Entries, Sparse, SparseBlock
from .pattern import gather, product, union

DIFFERENT_PINS = (
    "The KL divergence between conditionals that pin different nodes takes a solve for "
    "each node, whose results would pass the limit of 8 GiB."
)


@rules.sums.register(Sparse | SparseBlock, Diagonal, priority=10)
def _add_diagonal(a: Sparse | SparseBlock, b: Diagonal) -> Operator:
    return a.plus_diagonal(b.diagonal())


@rules.sums.register(Sparse, Sparse, priority=10)
def _add(a: Sparse, b: Sparse) -> Sparse:
    if a.pattern == b.pattern:
        entries = Entries(a.values + b.values, a.pattern)
    else:
        terms = jnp.concatenate([a.values, b.values])
        entries = Entries.summed(*union(a.pattern, b.pattern), terms)
    return Sparse(entries, mirrored=a.mirrored and b.mirrored)


@rules.products.register(Sparse, Sparse, priority=10)
def _multiply(a: Sparse, b: Sparse) -> Sparse:
    terms = product(a.pattern, b.pattern)
    values = a.values[opaque(terms.left)] * b.values[opaque(terms.right)]
    return Sparse(Entries.summed(terms.pattern, terms.place, values))


def _rescaled(a: Sparse, factors: Vector, axis: int) -> Sparse:
    return Sparse(Entries(a.values * take(factors, a.indices[axis]), a.pattern))


@rules.products.register(Diagonal, Sparse, priority=10)
def _scale_rows(a: Diagonal, b: Sparse) -> Sparse:
    return _rescaled(b, a.diagonal(), 0)


@rules.products.register(Sparse, Diagonal, priority=10)
def _scale_columns(a: Sparse, b: Diagonal) -> Sparse:
    return _rescaled(a, b.diagonal(), 1)


@rules.congruences.register(Diagonal, Sparse, priority=10)
def _change_units(transform: Diagonal, cov: Sparse) -> Sparse:
    scaled = _scale_columns(_scale_rows(transform, cov), transform)
    return Sparse(scaled, mirrored=cov.mirrored)


@rules.congruences.register(Sparse, Sparse, priority=10)
def _sandwich(transform: Sparse, cov: Sparse) -> Sparse:
    result = _multiply(_multiply(transform, cov), transform.transpose())
    return Sparse(result, mirrored=cov.mirrored)


@rules.congruences.register(Sparse, Diagonal, priority=10)
def _weighted_gram(transform: Sparse, cov: Diagonal) -> Operator:
    """`J D Jᵀ`. A long column of J would fill a large block, so it stays low-rank."""
    pattern, (n, m) = transform.pattern, transform.shape
    long = np.bincount(pattern.cols, minlength=m) > max(1024, 2 * n**0.5)
    short = transform
    if long.any():
        kept = np.flatnonzero(~long[pattern.cols])
        where = gather(pattern.shape, pattern.rows[kept], pattern.cols[kept])
        short = Sparse(Entries.summed(*where, transform.values[opaque(kept)]))
    gram = _multiply(_scale_columns(short, cov), short.transpose())
    gram = Sparse(gram, mirrored=True)
    if not long.any():
        return gram
    some = Rows(m, jnp.asarray(np.flatnonzero(long)))
    refuse_large_dense((n, len(some)), cov.dtype, "A matrix with many long rows")
    columns = Dense(transform.block(Rows(n), some))
    return add(gram, congruence(columns, Diagonal(some.take(cov.diagonal()))))


@rules.solve_traces.register(Sparse, Sparse, priority=10)
def _solve_trace(a: Sparse, b: Sparse) -> Scalar | None:
    """One selected inversion, if they share a pattern."""
    if a.pattern != b.pattern:
        return None  # The general rule finds it as a derivative.
    factor = factor_of(a, Need.DEFINITE)
    if not isinstance(factor, SparseFactor):
        return jnp.trace(factor.solve(densified(b))) * verified(b, Need.SYMMETRIC)
    return verified(b, Need.SYMMETRIC) * jnp.sum(factor.inverse_entries() * b.values)


@rules.solve_traces.register(SparseBlock, SparseBlock, priority=10)
def _solve_trace_of_blocks(a: SparseBlock, b: SparseBlock) -> Scalar | None:
    # Whether the blocks match is a traced value. If not, they go column by column.
    if a.rows.size != b.rows.size or sizes.is_tiny(a.shape[0]):
        return None
    if is_within_limit(a.shape, a.dtype) and effort.reached(Effort.DENSE):
        return None
    valid = require(a.rows.indices() == b.rows.indices(), DIFFERENT_PINS)
    mask = a.rows.mask()
    trace = rules.solve_traces(masked(a.parent, mask), masked(b.parent, mask))
    return valid * (trace - (a.rows.size - len(a.rows)))
