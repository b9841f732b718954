"""Entries of the inverse of a sparse matrix, from one selected inversion."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._core import general, rules
from ..._core.algebra import add
from ..._core.factor import Factor, Need, Vector
from ..._core.inverse import Inverse, precision_factor
from ..._core.operator import Operator
from ..._core.restriction import PaddedFactor, Submatrix
from ..._numerics import sizes
from ..._numerics.batching import CHUNK_ENTRIES, map_chunks, rarely
from .factor import SparseFactor
from .operator import Sparse, assembled
from .pattern import places_of

Pairs = tuple[Array, Array]


@rules.inverse_pairs.register(Inverse)
def inverse_pairs(cov: Inverse, pairs: Pairs) -> Vector | None:
    """Of the free precision. The gain and the pins are left to the caller."""
    part = cov.free_precision()
    matrix = general.flattened(part)
    whole = matrix.parent if isinstance(matrix, Submatrix) else matrix
    if not isinstance(whole, Sparse) or sizes.is_small_graph(cov.shape[0]):
        return None
    wider = _widened(whole, *pairs) if whole is matrix else None
    factor = cov._factor() if wider is None else precision_factor(wider, Need.DEFINITE)
    return _read(factor, *pairs)


def _widened(matrix: Sparse, rows: Array, columns: Array) -> Operator | None:
    """With zeros stored at the pairs that it lacks, if any are known to be."""
    if not (isinstance(rows, np.ndarray) and isinstance(columns, np.ndarray)):
        return None
    missing = places_of(matrix.pattern, rows, columns) == len(matrix.pattern)
    # A node with no neighbours has a covariance of zero with every other.
    missing &= ~matrix.pattern.alone[rows] & ~matrix.pattern.alone[columns]
    i, j = rows[missing], columns[missing]
    if not len(i):
        return None
    zeros = jnp.zeros(2 * len(i), matrix.dtype)
    return add(matrix, assembled(matrix.shape, np.r_[i, j], np.r_[j, i], zeros, True))


def _read(factor: Factor, rows: Array, columns: Array) -> Vector | None:
    if isinstance(factor, PaddedFactor):
        return _read(factor.whole, factor.rows.at(rows), factor.rows.at(columns))
    if not isinstance(factor, SparseFactor):
        return None
    places = factor.matrix.places(rows, columns)
    near = factor.inverse_entries().at[places].get(mode="fill", fill_value=0)
    if isinstance(rows, np.ndarray) and isinstance(columns, np.ndarray):
        return near
    missing = places == len(factor.matrix.pattern)
    far = rarely(
        jnp.any(missing),
        lambda: _by_solves(factor, rows, columns, missing),
        lambda: jnp.zeros_like(near),
    )
    return near + missing * far


def _by_solves(factor: Factor, rows: Array, columns: Array, wanted: Array) -> Vector:
    """The pairs that are wanted go first, and a chunk with none of them is skipped."""
    (n,), dtype = factor.diagonal_like.shape, factor.diagonal_like.dtype

    def chunk(some: Array) -> Vector:
        def solved() -> Vector:
            units = (jnp.arange(n)[:, None] == columns[some]).astype(dtype)
            return factor.solve(units)[rows[some], jnp.arange(len(some))]

        return rarely(
            jnp.any(wanted[some]), solved, lambda: jnp.zeros(len(some), dtype)
        )

    order = jnp.argsort(~wanted)
    found = map_chunks(chunk, order, max(n, CHUNK_ENTRIES // 16))
    return jnp.zeros_like(found).at[order].set(found)
