"""Operators that are made of sparse, diagonal and small parts, as one sparse matrix."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import lineax as lx
import numpy as np

from ..._core import general, rules
from ..._core.algebra import Scaled, Sum, add
from ..._core.dense import Dense
from ..._core.diagonal import Diagonal
from ..._core.inputs import as_array, convert
from ..._core.operator import Operator
from ..._core.picker import Picker
from ..._core.products import Congruence, Product, multiply
from ..._core.refusal import is_traced
from ..._core.restriction import Masked, Submatrix
from ..._core.rows import Rows
from ..._core.zero import Zero, with_values
from ..._numerics import sizes
from .indexing import Indices, take
from .operator import Entries, NotSparse, Sparse, as_sparse, assembled, at_most
from .pattern import MOST_TERMS, Pattern, count_terms, gather

T = TypeVar("T")


def if_sparse(flatten: Callable[[], T]) -> T | None:
    try:
        return flatten()
    except NotSparse:
        return None


def worthwhile(n: int) -> int:
    """The most entries with which a sparse factor beats a dense one of n rows."""
    return min(n * n // 4, MOST_TERMS)


def as_a_map(operator: Operator) -> Sparse | None:
    """A linear map as one sparse matrix, if its rows are short."""
    most = min(sizes.MOST_PAIRED * max(operator.shape), MOST_TERMS)
    dense = isinstance(operator, Dense)
    return None if dense else if_sparse(lambda: as_sparse(operator, most))


def as_one_matrix(operator: Operator) -> Sparse | None:
    """The operator as one sparse matrix, if it is worth factorising as that."""
    n = operator.shape[0]
    if sizes.is_small_graph(n):
        return None
    return if_sparse(lambda: as_sparse(operator, worthwhile(n)))


@rules.flattenings.register(Sum | Product | Congruence | Masked)
def _in_place_of_a_dense_factor(operator: Operator, _: None) -> Operator | None:
    if isinstance(operator, Masked):
        has_a_method = operator.solver is not None
    else:
        has_a_method = not operator._factors_densely()
    matrix = None if has_a_method else as_one_matrix(operator)
    if matrix is None or (operator._keeps_digits() and general.turns_dense(operator)):
        return None
    return matrix


@functools.lru_cache(maxsize=8)
def _band(n: int, width: int) -> tuple[Pattern, Indices]:
    """The diagonal, and then each of the next ones below it and above it."""
    pairs = [(np.arange(k, n), np.arange(n - k)) for k in range(width + 1)]
    pairs = pairs[:1] + [side for pair in pairs[1:] for side in (pair, pair[::-1])]
    return gather((n, n), *map(np.concatenate, zip(*pairs, strict=True)))


@convert.register(lx.TridiagonalLinearOperator)
def _convert(value: lx.TridiagonalLinearOperator, name: str, dtype: np.dtype) -> Sparse:
    bands = value.diagonal, value.lower_diagonal, value.upper_diagonal
    terms = jnp.concatenate([as_array(band, name, dtype, (None,)) for band in bands])
    return Sparse(Entries.summed(*_band(len(value.diagonal), 1), terms))


@as_sparse.register
def _(operator: Sparse, most: int) -> Sparse:
    return operator


@as_sparse.register
def _(operator: Diagonal | Zero, most: int) -> Sparse:
    values = with_values(operator).diagonal()
    return Sparse(Entries(values, _band(len(values), 0)[0]), mirrored=True)


@as_sparse.register
def _(operator: Scaled, most: int) -> Sparse:
    return as_sparse(operator.parent, most).scaled(operator.scalar)


@as_sparse.register
def _(operator: Sum, most: int) -> Sparse:
    terms = (as_sparse(term, most) for term in (operator.left, operator.right))
    return as_sparse(add(*terms), most)


def sparse_product(left: Sparse, right: Sparse, most: int) -> Sparse:
    # Many terms fall on each entry.
    at_most(count_terms(left.pattern, right.pattern), min(16 * most, MOST_TERMS))
    product = as_sparse(multiply(left, right), most)
    at_most(len(product.pattern), most)
    return product


@as_sparse.register
def _(operator: Product, most: int) -> Sparse:
    return sparse_product(
        as_sparse(operator.left, most), as_sparse(operator.right, most), most
    )


@as_sparse.register
def _(operator: Congruence, most: int) -> Sparse:
    cov, transform = as_sparse(operator.cov, most), as_sparse(operator.transform, most)
    result = sparse_product(
        sparse_product(transform, cov, most), transform.transpose(), most
    )
    return Sparse(result, mirrored=operator.symmetric)


@as_sparse.register
def _(operator: Masked, most: int) -> Sparse:
    matrix, keep = as_sparse(operator.parent, most), operator.keep
    rows, cols = matrix.indices
    kept = matrix.with_values(matrix.values * (take(keep, rows) & take(keep, cols)))
    return kept.plus_diagonal(~keep * jnp.asarray(operator.fill, matrix.dtype))


def selection(rows: Rows, dtype: np.dtype) -> Sparse:
    """The rows of the identity that a concrete index picks."""
    if is_traced(rows.index):
        raise NotSparse("Traced indices leave the sparsity pattern unknown.")
    down = np.arange(len(rows))
    across = down if rows.index is None else np.asarray(rows.index)
    return assembled((len(rows), rows.size), down, across, rows.flags().astype(dtype))


@as_sparse.register
def _(operator: Picker, most: int) -> Sparse:
    matrix = selection(operator.rows, operator.dtype)
    return matrix.transpose() if operator.transposed else matrix


@rules.stacks.register(Operator, Operator)
def _stack(top: Operator, bottom: Operator) -> Operator | None:
    first, second = as_a_map(top), as_a_map(bottom)
    if first is None or second is None:
        return None
    a, b, (m, n) = first.pattern, second.pattern, top.shape
    values = jnp.concatenate([first.values, second.values])
    where = np.append(a.rows, b.rows + m), np.append(a.cols, b.cols)
    return assembled((m + bottom.shape[0], n), *where, values)


@as_sparse.register
def _(operator: Submatrix, most: int) -> Sparse:
    down, across = (
        selection(rows, operator.dtype) for rows in (operator.rows, operator.columns)
    )
    part = sparse_product(down, as_sparse(operator.parent, most), most)
    return Sparse(
        sparse_product(part, across.transpose(), most), mirrored=operator.symmetric
    )
