"""The block-diagonal operator, whose like blocks are stacked and run under `vmap`."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ..._core import general
from ..._core.algebra import guarded, scale
from ..._core.checked import checked
from ..._core.dense import Dense
from ..._core.factor import (
    Columns,
    Factor,
    Need,
    Scalar,
    Vector,
)
from ..._core.inputs import (
    MatrixLike,
    common_dtype,
)
from ..._core.operator import Operator, for_each_member
from ..._core.refusal import Guard, guard_of
from ..._core.restriction import masked
from ..._core.rows import Rows
from ..._numerics import sizes
from .batches import as_batch, drawn, each, likeness, split_mask, stacked, summed
from .layout import Layout, Runs


class BlockDiag(Operator):
    """The blocks along a diagonal, with zeros elsewhere.

    Every operation costs the sum of its costs on the blocks. Blocks of one shape and
    structure run as one batch wherever they lie, so the compiled program does not grow
    with their number.

    Args:
        *blocks: Matrices of any kind and shape. A `(count, rows, columns)` array
            stands for that many blocks; under `jit`, pass many blocks that way.

    Examples:
        >>> import numpy as np, schurx as sx
        >>> cov = sx.BlockDiag([[4]], np.tile([[2, 1], [1, 2]], (1000, 1, 1)))
        >>> cov.shape, cov.mv(np.ones(2001))[:3].tolist()
        ((2001, 2001), [4.0, 3.0, 3.0])
    """

    batches: tuple[Operator, ...]
    """Like blocks as one operator, whose arrays have one more leading axis."""
    runs: Runs = eqx.field(static=True)

    def __init__(self, *blocks: MatrixLike):
        dtype, numbers = common_dtype(*blocks), dict[Hashable, int]()
        members: dict[int, list] = {}
        order = []
        for position, block in enumerate(blocks):
            operator, count = as_batch(block, f"blocks[{position}]", dtype)
            if count != 0:
                number = numbers.setdefault(likeness(operator, count), len(numbers))
                members.setdefault(number, []).append((operator, count))
                order.append((number, count or 1))
        if not order:
            raise ValueError("`BlockDiag` needs at least one block.")
        self.batches = tuple(map(stacked, members.values()))
        self.runs = tuple(
            (number, sum(count for _, count in run))
            for number, run in itertools.groupby(order, lambda entry: entry[0])
        )

    def holding(self, batches: Sequence[Operator]) -> "BlockDiag":
        """Other blocks in the same places."""
        return self.replace(batches=tuple(batches))

    def mapped(
        self, function: Callable[..., Operator], *others: Sequence
    ) -> "BlockDiag":
        return self.holding(each(function, self.batches, *others))

    @property
    def rows(self) -> Layout:
        return Layout(self.runs, tuple(batch.shape[0] for batch in self.batches))

    @property
    def columns(self) -> Layout:
        return Layout(self.runs, tuple(batch.shape[1] for batch in self.batches))

    @property
    def square_blocks(self) -> bool:
        return self.rows == self.columns

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.size, self.columns.size

    @property
    def dtype(self) -> np.dtype:
        return self.batches[0].dtype

    @property
    def symmetric(self) -> bool:
        return all(batch.symmetric for batch in self.batches)

    @property
    def semidefinite(self) -> bool:
        return all(batch.semidefinite for batch in self.batches)

    def is_batched(self) -> bool:
        return any(each(lambda B: B.is_batched(), self.batches))

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        parts = self.columns.split(x)
        return self.rows.join(each(lambda B, x: B.matmul(x), self.batches, parts))

    def transpose(self) -> Operator:
        return self.mapped(lambda B: B.transpose())

    def diagonal(self) -> Vector:
        if not self.square_blocks:
            return super().diagonal()
        return self.rows.join(each(lambda B: B.diagonal(), self.batches))

    def magnitude(self) -> Vector:
        if not self.square_blocks:
            return super().magnitude()
        return self.rows.join(each(lambda B: B.magnitude(), self.batches))

    def _pairs(self, rows: Array, columns: Array) -> Vector:
        xp: Any = np if isinstance(rows, np.ndarray) else jnp

        def of_batch(batch: Operator, top: np.ndarray, left: np.ndarray) -> Vector:
            member = xp.maximum(xp.searchsorted(top, rows, "right") - 1, 0)
            i, j = rows - xp.take(top, member), columns - xp.take(left, member)
            inside = (i >= 0) & (i < batch.shape[0]) & (j >= 0) & (j < batch.shape[1])
            i, j = i * inside, j * inside
            if math.prod(batch.shape) <= len(rows) or sizes.is_tiny(max(batch.shape)):
                return inside * each(general.densified, [batch])[0][member, i, j]
            (found,) = each(lambda B: B._pairs(i, j), [batch])
            return inside * found[member, jnp.arange(len(rows))]

        parts = zip(
            self.batches, self.rows.starts(), self.columns.starts(), strict=True
        )
        found = (of_batch(*part) for part in parts if 0 not in part[0].shape)
        return sum(found, jnp.zeros(len(rows), self.dtype))

    def scaled(self, scalar: Scalar) -> Operator:
        return self.mapped(lambda B: scale(B, scalar))

    def promised(self) -> Operator:
        return self.mapped(general.promise) if self.square_blocks else self

    def _guarded(self, valid: Guard) -> Operator:
        return self.mapped(lambda B: guarded(B, valid))

    @for_each_member
    @checked
    def as_matrix(self) -> Float[Array, "m n"]:
        formed = self.mapped(lambda B: Dense(B.as_matrix()))
        matrix = formed.block(*map(Rows, self.shape))
        return guard_of(matrix) * matrix

    def verify(self, need: Need, rows: Rows) -> Guard:
        if not self.square_blocks:
            return super().verify(need, rows)
        masks = split_mask(rows.mask(), self.rows)
        guards = each(
            lambda B, own: jnp.asarray(B.verify(need, own)), self.batches, masks
        )
        return guard_of(summed(guards))

    def masked(self, mask: Rows) -> Operator | None:
        if not self.square_blocks:
            return None
        return self.mapped(masked, split_mask(mask, self.rows))

    @property
    def _on_a_subspace(self) -> bool:  # type: ignore[override]
        return self.square_blocks and any(x._on_a_subspace for x in self.batches)

    def factor(self, need: Need) -> Factor:
        if not self.square_blocks:
            return super().factor(need)
        return BlockFactor(
            each(lambda B: general.factor_of(B, need, subspace=True), self.batches),
            self.rows,
            self.dtype,
        )

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        if not self.square_blocks:
            return super().draw(key, count)
        draws = drawn(lambda B, k: B.draw(k, count), self.batches, key, self.rows)
        assert draws is not None
        return guard_of(draws) * draws

    def root(self) -> Operator | None:
        return self.mapped(general.root_of) if self.square_blocks else None

    def plan(self) -> str:
        if not self.square_blocks:
            return super().plan()
        batches = zip(self.rows.counts, self.batches, strict=True)
        return "; ".join(
            f"a batch of {count} blocks of size {B.shape[0]} ({B.plan()})"
            for count, B in batches
        )


class BlockFactor(Factor):
    batches: tuple[Factor, ...]
    layout: Layout = eqx.field(static=True)
    dtype: np.dtype = eqx.field(static=True)

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.layout.size,), self.dtype)

    def _each(self, function: Callable, *arrays: Array) -> tuple:
        return each(function, self.batches, *map(self.layout.split, arrays))

    def _joined(self, function: Callable, *arrays: Array) -> Array:
        result = self.layout.join(self._each(function, *arrays))
        return guard_of(result, 0) * result

    def solve(self, rhs: Columns) -> Columns:
        return self._joined(lambda F, b: F.solve(b), rhs)

    def inv_quad(self, rhs: Columns) -> Float[Array, " k"]:
        return summed(self._each(lambda F, b: F.inv_quad(b), rhs))

    def logdet(self) -> Scalar:
        return summed(self._each(lambda F: F.logdet()))

    def log_volume(self) -> Scalar:
        return summed(self._each(lambda F: F.log_volume()))

    def inverse_diagonal(self) -> Vector:
        return self._joined(lambda F: F.inverse_diagonal())

    def draw_inverse(self, key: PRNGKeyArray, count: int) -> Columns | None:
        return drawn(
            lambda F, k: F.draw_inverse(k, count), self.batches, key, self.layout
        )

    def nullity(self) -> Scalar | None:
        counts = [x for x in self._each(lambda F: F.nullity()) if x is not None]
        return summed(counts) if counts else None

    def null_part(self, x: Columns) -> Columns:
        return self.layout.join(self._each(lambda F, b: F.null_part(b), x))

    def added_jitter(self) -> Vector:
        def jitter(factor: Factor) -> Vector:
            added = factor.added_jitter()
            return jnp.zeros_like(factor.diagonal_like) if added is None else added

        return self.layout.join(self._each(jitter))
