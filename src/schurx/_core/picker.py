"""Readings by index, as a linear map."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from . import rules
from .factor import Columns
from .operator import Operator
from .restriction import submatrix
from .rows import Rows


class Picker(Operator):
    """The rows of the identity that `rows` picks by index, or their transpose."""

    rows: Rows
    element_type: np.dtype = eqx.field(static=True)
    transposed: bool = eqx.field(static=True, default=False)
    _plain = True

    @property
    def shape(self) -> tuple[int, int]:
        picked, size = len(self.rows), self.rows.size
        return (size, picked) if self.transposed else (picked, size)

    @property
    def dtype(self) -> np.dtype:
        return self.element_type

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        return self.rows.spread(x) if self.transposed else self.rows.take(x)

    def transpose(self) -> Operator:
        return self.replace(transposed=not self.transposed)

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        if self.transposed:
            return self.transpose().block(columns, rows).T
        picked = rows.take(self.rows.indices())
        return (picked[:, None] == columns.indices()).astype(self.dtype)

    def astype(self, dtype: DTypeLike) -> Operator:
        return self.replace(element_type=jnp.dtype(dtype))


@rules.congruences.register(Picker, priority=20)
def _pick(picker: Picker, cov: Operator) -> Operator | None:
    if not picker.transposed or picker.rows.index is None:
        return submatrix(cov, picker.rows, picker.rows)
    return None
