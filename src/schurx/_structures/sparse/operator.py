"""The sparse operator and its Cholesky factor."""

import dataclasses
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from jax.experimental import sparse as jsparse
from jaxtyping import Array, Float, PRNGKeyArray

from ..._core.factor import (
    NOT_DEFINITE,
    Columns,
    Factor,
    Need,
    Scalar,
    Vector,
    implicit_solve,
)
from ..._core.inputs import as_array, common_dtype, convert, expect_shape, real_array
from ..._core.operator import Operator
from ..._core.refusal import is_traced, require
from ..._core.restriction import Submatrix
from ..._core.selection import Mask, Selection
from ..._numerics import roundoff
from ..._numerics.supernodal import cholesky, sweeps
from ..._numerics.supernodal.plan import Plan
from ..._numerics.supernodal.sweeps import Panels, add_at, take
from ..._numerics.supernodal.tree import Indices
from .pattern import Pattern, gather, mirror_of, plan_of, transposed

T = TypeVar("T")

# A sparse covariance may be singular up to this size, where it is factorised densely.
SINGULAR_SIZE = 2048

NOT_FINITE = "The sparse matrix holds NaN or infinity."
NOT_SYMMETRIC = (
    "The sparse matrix is not symmetric, or it holds NaN or infinity. If it stores one "
    "triangle only, add the other."
)
TRACED_PATTERN = (
    "`{}` is traced, but a sparsity pattern must be known before tracing. Close over "
    "edges or `BCOO.indices` that were made beforehand, or build the operator "
    "outside and pass it in. Its values may be traced."
)


def opaque(indices: T) -> T:
    """Host arrays that XLA will not try to fold, slowly, into larger constants."""
    return lax.optimization_barrier(indices)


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
            rectangular.

    Examples:
        >>> import scipy.sparse, schurx as sx
        >>> Q = sx.Sparse(scipy.sparse.csr_array([[2, -1], [-1, 1]]))
        >>> sx.variance(sx.inv(Q)).round(6).tolist()
        [1.0, 2.0]
    """

    values: Float[Array, " nnz"]
    pattern: Pattern = eqx.field(static=True)
    mirrored: bool = eqx.field(static=True)
    """Whether it is symmetric by construction."""

    def __init__(self, matrix: Any, *, mirrored: bool = False):
        if not isinstance(matrix, Entries | Sparse):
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

    def is_batched(self) -> bool:
        return self.values.ndim > 1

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
            return self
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

    def block(self, rows: Selection, columns: Selection) -> Float[Array, "r c"]:
        def places(selection: Selection) -> Array:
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

    def submatrix(self, rows: Selection, columns: Selection) -> Operator | None:
        return (
            SparseBlock(self, rows, None) if rows is columns and rows.unique else None
        )

    def masked(self, mask: Mask) -> "Sparse":
        (rows, cols), keep = self.indices, jnp.asarray(mask.keep)
        kept = take(keep, rows) & take(keep, cols)
        return self.with_values(jnp.where(kept, self.values, rows == cols))

    def scaled(self, scalar: Scalar) -> "Sparse":
        return self.with_values(scalar * self.values)

    def verify_symmetric(self, rows: Selection | None = None) -> Scalar | float:
        if self.mirrored:
            return 1.0
        i, j = self.indices
        # An entry with no mirror image in the pattern is compared with zero.
        mirror = self.values.at[opaque(mirror_of(self.pattern))].get(
            mode="fill", fill_value=0
        )
        unit = jnp.sqrt(self.magnitude())
        size = jnp.maximum(take(unit, i) * take(unit, j), jnp.abs(self.values))
        bound = roundoff.asymmetry_leeway(self.dtype) * size
        return require(jnp.abs(self.values - mirror) <= bound, NOT_SYMMETRIC)

    def factor(self, need: Need) -> Factor:
        small = self.shape[0] <= SINGULAR_SIZE
        if self.shape[0] == 0 or (need is Need.SEMIDEFINITE and small):
            return super().factor(need)
        return self.cholesky()

    def cholesky(self) -> "SparseFactor":
        valid = require(jnp.isfinite(self.values), NOT_FINITE) * self.verify_symmetric()
        plan, fixed = self.analysis(), lax.stop_gradient(self)
        frozen = sweeps.eliminate(plan, fixed.values)
        definite = cholesky.is_definite(plan, fixed.diagonal(), frozen)
        valid *= require(definite, NOT_DEFINITE)
        return SparseFactor(self, frozen, jnp.asarray(valid, self.dtype))

    def analysis(self) -> Plan:
        return opaque(plan_of(self.pattern))

    def plan(self) -> str:
        plan = plan_of(self.pattern)
        return (
            f"sparse Cholesky of {len(self.pattern):,} entries, which fill to "
            f"{plan.entries:,}, in {len(plan.batches)} batches of dense blocks"
        )


class SparseBlock(Submatrix):
    """A principal block of a sparse matrix. It keeps the pattern of the whole."""

    def _over(self, parent: Operator | None) -> "SparseBlock":
        return dataclasses.replace(self, parent=parent)  # type: ignore[arg-type]

    def plus_diagonal(self, diagonal: Vector) -> "SparseBlock":
        assert isinstance(self.parent, Sparse)
        return self._over(self.parent.plus_diagonal(self.rows.spread(diagonal)))

    def transpose(self) -> Operator:
        return self._over(self.parent.transpose())

    def masked(self, mask: Mask) -> Operator:
        keep = self.rows.spread(mask.keep.astype(jnp.int32)) > 0
        return self._over(self.parent.masked(Mask(keep)))

    def scaled(self, scalar: Scalar) -> Operator:
        return self._over(self.parent.scaled(scalar))


class SparseFactor(Factor):
    """The Cholesky factor of a sparse matrix, which carries the derivatives."""

    matrix: Sparse
    frozen: Panels
    valid: Scalar

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.matrix.in_structure()

    def _live(self) -> tuple[Plan, Panels]:
        plan = self.matrix.analysis()
        return plan, cholesky.live(plan, self.matrix.values, self.frozen)

    def solve(self, rhs: Columns) -> Columns:
        plan = self.matrix.analysis()
        return self.valid * implicit_solve(
            self.matrix.matmul, lambda b: sweeps.substitute(plan, self.frozen, b), rhs
        )

    def logdet(self) -> Scalar:
        plan = self.matrix.analysis()
        return self.valid * cholesky.logdet(plan, self.matrix.values, self.frozen)

    def inverse_diagonal(self) -> Vector:
        return self.valid * sweeps.invert_selected(*self._live())[0]

    def draw_inverse(self, key: PRNGKeyArray, count: int) -> Columns:
        white = jax.random.normal(key, (self.matrix.shape[0], count), self.matrix.dtype)
        return self.valid * sweeps.substitute_back(*self._live(), white)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        return self.matrix.matmul(self.draw_inverse(key, count))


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
