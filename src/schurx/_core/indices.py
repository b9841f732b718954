"""Turn the indices, slices and masks that users hold into `Rows`, or say why not."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .arrays import plain_array
from .inputs import expect_shape
from .refusal import Guard, is_traced, require
from .rows import Rows


def as_mask(value: Any, name: str, n: int) -> Rows:
    if value is None:
        return Rows(n)
    array = plain_array(value, name)
    if array.dtype != bool:
        raise TypeError(f"`{name}` has dtype {array.dtype}, but it must be boolean.")
    expect_shape(array.shape, (n,), name)
    return Rows.where(array)


def as_rows(value: Any, name: str, n: int, *, repeats: bool) -> tuple[Rows, Guard]:
    """Indices, a slice or a concrete mask, and a guard against bad traced indices."""
    if isinstance(value, slice):
        value = np.arange(*value.indices(n))
    index = plain_array(value, name)
    if index.dtype == bool:
        if is_traced(index):
            raise TypeError(
                f"`{name}` is a traced boolean mask, so the size of the result is "
                "unknown. Use `impute`, whose shapes are fixed, or pass indices."
            )
        expect_shape(index.shape, (n,), name)
        index = np.flatnonzero(index)
    if index.size and not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"`{name}` has dtype {index.dtype}, but it needs integers.")
    expect_shape(index.shape, (None,), name)
    if not repeats and len(index) > n:
        raise ValueError(f"`{name}` has {len(index)} indices for only {n} variables.")
    if is_traced(index):
        return _traced_rows(jnp.asarray(index), n, repeats)
    index = np.asarray(index)
    outside = index[(index < -n) | (index >= n)]
    if outside.size:
        raise ValueError(f"`{name}` holds {outside[0]}, out of range for size {n}.")
    index = (index.astype(np.int64) % max(n, 1)).astype(np.int32)
    repeated = np.flatnonzero(np.bincount(index) > 1)
    if repeated.size and not repeats:
        raise ValueError(
            f"`{name}` repeats variable {repeated[0]}. Use `observe` for repeated "
            "measurements."
        )
    return Rows(n, index, unique=not repeated.size), 1.0  # type: ignore[arg-type]


def _traced_rows(index: Array, n: int, repeats: bool) -> tuple[Rows, Guard]:
    signed = jnp.issubdtype(index.dtype, jnp.signedinteger)
    index = index.astype(jnp.int32) if index.dtype.itemsize < 4 else index
    sound = jnp.all((index < n) & (index >= (-n if signed else 0)))
    rows = Rows(
        n, index.astype(jnp.int32) % max(n, 1), unique=not repeats or len(index) < 2
    )
    if not repeats:
        sound &= jnp.sum(rows.mask().flags()) == len(index)
    return rows, require(sound, "An index is out of range or repeated.")


def complement(rows: Rows) -> Rows:
    """The variables that some distinct indices leave out, in rising order."""
    n, index = rows.size, rows.index
    if isinstance(index, np.ndarray):
        return Rows(n, np.setdiff1d(np.arange(n, dtype=np.int32), index, True))  # type: ignore[arg-type]
    return Rows(n, jnp.flatnonzero(~rows.mask().flags(), size=n - len(rows)))
