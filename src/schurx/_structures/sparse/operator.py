"""The sparse operator and its Cholesky factor."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import lineax as lx
import numpy as np
import scipy.sparse
from jax import lax
from jax.experimental import sparse as jsparse
from jaxtyping import Array, Float

from ..._core import general
from ..._core.dense import Dense
from ..._core.factor import (
    Columns,
    Factor,
    Need,
    Scalar,
    Vector,
    spoiled,
)
from ..._core.inputs import (
    as_array,
    as_operator,
    common_dtype,
    convert,
    expect_shape,
    real_array,
)
from ..._core.operator import Operator
from ..._core.refusal import Guard, is_traced, require
from ..._core.restriction import Submatrix, masked
from ..._core.rows import Rows
from ..._numerics import effort, roundoff, sizes
from ..._numerics.batching import proven_or
from ..._numerics.effort import Effort
from .factor import SparseFactor, described
from .indexing import Indices, add_at, opaque, take
from .pattern import MOST_TERMS, Pattern, gather, mirror_of, places_of, transposed
from .tridiagonal import TridiagonalFactor

NOT_SYMMETRIC = (
    "The sparse {subject} is not symmetric. If it stores one triangle only, add the "
    "other."
)
TRACED_PATTERN = (
    "`{}` is traced, but a sparsity pattern must be known before tracing. Close over "
    "edges or `BCOO.indices` that were made beforehand, or build the operator "
    "outside and pass it in. Its values may be traced."
)


class Entries(eqx.Module):
    """Values that are already in the order of their pattern."""

    values: Float[Array, " nnz"]
    pattern: Pattern = eqx.field(static=True)

    @classmethod
    def summed(cls, pattern: Pattern, place: Indices, terms: Array) -> "Entries":
        zeros = jnp.zeros(len(pattern), terms.dtype)
        return cls(add_at(zeros, opaque(place), terms), pattern)


class Sparse(Operator):
    """A sparse matrix with a fixed pattern, whose values may be traced.

    Products cost O(nnz). Solves, determinants, draws and all marginal variances of
    `inv(Sparse(Q))` need Q symmetric positive definite, and use a direct factorisation:
    O(n^1.5) on a planar graph. A pattern is analysed once, when first factorised.

    Args:
        matrix: A SciPy sparse matrix of any format, a BCOO or BCSR with concrete
            indices, or a concrete dense array. Repeated entries are summed. It may be
            rectangular. It may also be any `BlockDiag`, `Kronecker`, `KroneckerSum`,
            sum or product of sparse, diagonal, banded and dense parts, whose values may
            be traced. Every entry of a dense part is kept, zero or not.

    Examples:
        >>> import scipy.sparse, schurx as sx
        >>> Q = sx.Sparse(scipy.sparse.csr_array([[2, -1], [-1, 1]]))
        >>> sx.variance(sx.inv(Q)).round(6).tolist()
        [1.0, 2.0]
    """

    values: Float[Array, " nnz"]
    pattern: Pattern = eqx.field(static=True)
    mirrored: bool = eqx.field(static=True)
    """Whether it was symmetric by construction: a tag, which is still checked."""

    def __init__(self, matrix: Any, *, mirrored: bool = False):
        if isinstance(matrix, lx.AbstractLinearOperator) and type(matrix) is not Sparse:
            matrix = as_sparse(as_operator(matrix, "matrix"), MOST_TERMS)
            mirrored |= matrix.mirrored
        elif not isinstance(matrix, Entries | Sparse):
            matrix = _read(matrix, "matrix", None)
        self.values, self.pattern = matrix.values, matrix.pattern
        self.mirrored = mirrored

    def with_values(self, values: Float[Array, " nnz"]) -> "Sparse":
        """The same pattern, after a change that keeps any symmetry."""
        return Sparse(Entries(values, self.pattern), mirrored=self.mirrored)

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.shape

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def symmetric(self) -> bool:
        return self.mirrored

    @property
    def indices(self) -> tuple[Array, Array]:
        """The row and the column of each value."""
        return opaque((self.pattern.rows, self.pattern.cols))  # type: ignore[return-value]

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        result = jnp.zeros((self.shape[0], x.shape[1]), self.dtype)
        if not len(self.pattern):
            return result
        rows, cols = self.indices
        return add_at(result, rows, self.values[:, None] * take(x, cols))

    def transpose(self) -> "Sparse":
        if self.mirrored:
            return self.with_values(self._mirror())
        return Sparse(Entries.summed(*transposed(self.pattern), self.values))

    def diagonal(self) -> Vector:
        on_diagonal = self.pattern.diagonal
        values = self.values[opaque(on_diagonal)]
        if len(on_diagonal) == min(self.shape):
            return values
        zeros = jnp.zeros(min(self.shape), self.dtype)
        return zeros.at[self.pattern.rows[on_diagonal]].set(values)

    def plus_diagonal(self, diagonal: Vector) -> "Sparse":
        index = opaque(self.pattern.diagonal)
        return self.with_values(add_at(self.values, index, diagonal))

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        def places(selection: Rows) -> Array:
            """For each variable, a place where it is selected, or one past the end."""
            count = len(selection)
            nowhere = jnp.full(selection.size, count)
            return nowhere.at[selection.indices()].min(jnp.arange(count))

        block = jnp.zeros((len(rows), len(columns)), self.dtype)
        if not block.size:
            return block
        (i, j), down, across = self.indices, places(rows), places(columns)
        block = block.at[down[i], across[j]].add(self.values, mode="drop")
        block = block if rows.unique else block[rows.take(down)]
        return block if columns.unique else block[:, columns.take(across)]

    def places(self, rows: Array, columns: Array) -> Array:
        """The place among the values of each of these entries, or one past the end."""
        pattern = self.pattern
        if isinstance(rows, np.ndarray) and isinstance(columns, np.ndarray):
            return opaque(places_of(pattern, rows, columns))
        host = pattern.starts, np.append(pattern.cols, np.int32(-1))
        starts, cols = map(jnp.asarray, opaque(host))
        end, longest = (
            take(starts, rows + 1),
            int(np.diff(pattern.starts).max(initial=0)),
        )

        def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = low + (high - low) // 2
            later = (low < high) & (take(cols, middle) < columns)
            return jnp.where(later, middle + 1, low), jnp.where(later, high, middle)

        place, _ = lax.fori_loop(
            0, longest.bit_length(), halve, (take(starts, rows), end)
        )
        return jnp.where(
            (place < end) & (take(cols, place) == columns), place, len(pattern)
        )

    def _pairs(self, rows: Array, columns: Array) -> Vector:
        return jnp.append(self.values, 0)[self.places(rows, columns)]

    def submatrix(self, rows: Rows, columns: Rows) -> Operator | None:
        return (
            SparseBlock(self, rows, None) if rows is columns and rows.unique else None
        )

    def masked(self, mask: Rows) -> "Sparse":
        (rows, cols), keep = self.indices, jnp.asarray(mask.flags())
        kept = take(keep, rows) & take(keep, cols)
        return self.with_values(jnp.where(kept, self.values, rows == cols))

    def scaled(self, scalar: Scalar) -> "Sparse":
        return self.with_values(scalar * self.values)

    def _entrywise(self, function: Callable[[Array], Array]) -> "Sparse":
        return self.with_values(function(self.values))

    def _less_columns(self, idle: np.ndarray) -> "Sparse":
        rows, cols = self.pattern.rows, self.pattern.cols
        kept = np.flatnonzero(~np.isin(cols, idle))
        if len(kept) == len(cols):
            return self
        return assembled(self.shape, rows[kept], cols[kept], self.values[opaque(kept)])

    def _mirror(self) -> Float[Array, " nnz"]:
        """Each entry's mirror image, or zero if the pattern has none."""
        places = opaque(mirror_of(self.pattern))
        return self.values.at[places].get(mode="fill", fill_value=0)

    def absolute_row_sums(self) -> Vector:
        zeros = jnp.zeros(self.shape[0], self.dtype)
        return add_at(zeros, self.indices[0], jnp.abs(self.values))

    def verify(self, need: Need, rows: Rows) -> Guard:
        (i, j), unit = self.indices, jnp.sqrt(self.magnitude())
        size = jnp.maximum(take(unit, i) * take(unit, j), jnp.abs(self.values))
        bound = roundoff.asymmetry_leeway(self.dtype) * size
        valid = require(jnp.abs(self.values - self._mirror()) <= bound, NOT_SYMMETRIC)

        def semidefinite() -> Array:
            # Springs make a diagonal that dominates its rows, which is proof enough.
            sums = self.absolute_row_sums()
            dominant = sums <= (2 + roundoff.leeway(self.dtype)) * self.diagonal()
            part = masked(self, rows.mask())
            return proven_or(jnp.all(dominant), lambda: general.has_factor(part))

        return valid * general.verdict(need, True, semidefinite)

    def factor(self, need: Need) -> Factor:
        if self.shape[0] == 0 or general.may_be_indefinite(self, need):
            return super().factor(need)
        if sizes.is_small_graph(self.shape[0]):
            symmetric = general.verified(self, Need.SYMMETRIC)
            definite = Need.DEFINITE if need is Need.INVERTIBLE else need
            return spoiled(general.dense_root(self, definite), symmetric)
        general_band = (
            need is Need.INVERTIBLE
            and not self.semidefinite
            and self.pattern.is_tridiagonal
        )
        if general_band and effort.reached(Effort.DENSE):
            rows, cols = self.indices
            bands = jnp.zeros((3, self.shape[0]), self.dtype)
            return TridiagonalFactor.of(
                bands.at[1 + cols - rows, rows].set(self.values)
            )
        return SparseFactor.of(self, need)

    def plan(self) -> str:
        if sizes.is_small_graph(self.shape[0]):
            return "dense Cholesky, which is quicker at this size, O(n³)"
        return described(self.pattern)


class SparseBlock(Submatrix):
    """A principal block of a sparse matrix. It keeps the pattern of the whole."""

    def _over(self, parent: Operator | None) -> "SparseBlock":
        return self.replace(parent=parent)

    def plus_diagonal(self, diagonal: Vector) -> "SparseBlock":
        assert isinstance(self.parent, Sparse)
        return self._over(self.parent.plus_diagonal(self.rows.spread(diagonal)))

    def masked(self, mask: Rows) -> Operator:
        return self._over(self.parent.masked(self.rows.keeping(mask).mask()))


class NotSparse(ValueError):
    """A part of an operator has no sparse form, or the whole has too many entries."""


def at_most(count: int, most: int) -> None:
    if count > most:
        raise NotSparse(f"The sparse form would take {count:,} terms, over {most:,}.")


def assembled(
    shape: tuple[int, int],
    rows: Indices,
    cols: Indices,
    terms: Array,
    mirrored: bool = False,
) -> Sparse:
    """The sum of terms at these places."""
    return Sparse(Entries.summed(*gather(shape, rows, cols), terms), mirrored=mirrored)


@functools.singledispatch
def as_sparse(operator: Operator, most: int) -> Sparse:
    """The operator with about `most` entries at most. Otherwise raises `NotSparse`."""
    (m, n), name = operator.shape, type(operator).__name__
    if not (isinstance(operator, Dense) or sizes.is_small(min(m, n))):
        raise NotSparse(f"The {name} of shape {(m, n)} has no sparse form.")
    at_most(m * n, most)
    values, (rows, cols) = (
        general.densified(operator),
        np.indices((m, n)).reshape(2, -1),
    )
    return assembled((m, n), rows, cols, values.ravel(), operator.symmetric)


def _read(matrix: Any, name: str, dtype: np.dtype | None) -> Entries:
    """The entries of any matrix that `Sparse` accepts."""
    if isinstance(matrix, jsparse.BCOO | jsparse.BCSR):
        rows, cols, data = _read_jax(matrix, name)
    elif scipy.sparse.issparse(matrix):
        expect_shape(matrix.shape, (None, None), name)
        listed = matrix.tocoo()
        rows, cols, data = listed.row, listed.col, listed.data
    elif is_traced(matrix):
        raise TypeError(TRACED_PATTERN.format(name))
    else:
        matrix = np.asarray(real_array(matrix, name))
        expect_shape(matrix.shape, (None, None), name)
        rows, cols = np.nonzero(matrix)
        data = matrix[rows, cols]
    terms = as_array(data, name, common_dtype(data) if dtype is None else dtype)
    return Entries.summed(*gather(matrix.shape, rows, cols), terms)


def _read_jax(matrix: Any, name: str) -> tuple[Indices, Indices, Array]:
    expect_shape(matrix.shape, (None, None), name)
    if matrix.n_batch or matrix.n_dense:
        raise ValueError(f"`{name}` needs two sparse axes: n_batch = n_dense = 0.")
    compressed = isinstance(matrix, jsparse.BCSR)
    if is_traced((matrix.indices, matrix.indptr if compressed else None)):
        raise TypeError(TRACED_PATTERN.format(f"{name}.indices"))
    indices = np.asarray(matrix.indices).astype(np.int64)
    if compressed:
        rows = np.searchsorted(
            np.asarray(matrix.indptr), np.arange(len(indices)), "right"
        )
        indices = np.stack([rows - 1, indices], axis=1)
    # As in JAX, a negative index counts from the end and one out of range is padding.
    indices += (indices < 0) * np.array(matrix.shape)
    real = np.flatnonzero(((indices >= 0) & (indices < matrix.shape)).all(axis=1))
    return indices[real, 0], indices[real, 1], matrix.data[real]


@convert.register(scipy.sparse.sparray)
@convert.register(scipy.sparse.spmatrix)
@convert.register(jsparse.BCOO)
@convert.register(jsparse.BCSR)
def _convert(value: Any, name: str, dtype: np.dtype) -> Operator:
    return Sparse(_read(value, name, dtype))
