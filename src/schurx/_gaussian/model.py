"""The arguments of a call that conditions, converted but not yet checked."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import rules
from .._core.dense import Dense
from .._core.flat import Flat
from .._core.indices import as_mask, as_rows
from .._core.inputs import (
    MatrixLike,
    Precise,
    VectorLike,
    as_data,
    as_gaussian,
    batch_of,
    common_dtype,
    is_operator,
    real_array,
)
from .._core.operator import Operator
from .._core.picker import Picker
from .._core.refusal import Guard
from .._core.rows import Rows
from .._core.unrounded import as_map
from .._numerics import sizes
from .._numerics.batching import each_and_first
from .noise import NoiseLike, as_noise

T = TypeVar("T")

GAPS = {
    "y": "Leave gaps out with `mask`. If they differ within a batch, use `jax.vmap`.",
    "values": "A batch shares its gaps. If they differ within it, use `jax.vmap`.",
    "obs_values": "For gaps, use `impute`.",
}
"""What to do about NaN, by the name that each caller gives its data."""


class Model(NamedTuple):
    """Arguments of the right shapes and types, whose values are yet to be checked."""

    loc: Precise
    cov: Operator
    design: Operator
    data: Precise
    noise: Operator | None
    mask: Rows
    valid: Guard
    """NaN if traced indices were bad."""
    name: str
    """What the caller calls the data."""
    some_exact: bool = False

    @property
    def batch(self) -> tuple[int, ...]:
        return batch_of(self.loc, self.data, self.name)


def for_each_data_set(
    function: Callable[[Model], tuple[Array, T]], model: Model
) -> tuple[Array, T]:
    """An array for each data set of a batch, and the covariance that they share."""
    batch = model.batch
    if not batch:
        return function(model)

    def stacked(x: Array) -> Array:
        rows = jnp.broadcast_to(x, (*batch, x.shape[-1]))
        # The covariance comes from data that no fault in the others can spoil.
        return jnp.pad(rows.reshape(math.prod(batch), x.shape[-1]), ((1, 0), (0, 0)))

    each, common = each_and_first(
        lambda loc, data: function(model._replace(loc=loc, data=data)),
        model.loc.map(stacked),
        model.data.map(stacked),
    )
    return each[1:].reshape(*batch, *each.shape[1:]), common


def converted(
    loc: VectorLike,
    cov: MatrixLike,
    H: MatrixLike | None,
    y: VectorLike,
    noise: NoiseLike | None,
    mask: VectorLike | None,
    name: str = "y",
) -> Model:
    dtype = common_dtype(loc, cov, H, y, noise)
    mean, cov = as_gaussian(loc, cov, dtype, batch=True)
    design, valid = as_design(H, dtype, cov.shape[0], isinstance(cov, Flat))
    m, cov = design.shape[0], suited_to(design, cov)
    rows = as_mask(mask, "mask", m)
    data = as_data(y, name, dtype, m, GAPS[name], rows.keep)
    if type(design) is Dense and not is_operator(H):
        data = _less_the_cast_of(real_array(H, "H"), real_array(loc, "loc"), data)
    spread, zeros = (None, m) if noise is None else as_noise(noise, dtype, m)
    spread = None if zeros == m else spread
    return Model(mean, cov, design, data, spread, rows, valid, name, zeros > 0)


def suited_to(transform: Operator, cov: Operator) -> Operator:
    """A sparse map needs a pattern, so concrete indices must not be traced with it."""
    few = sizes.is_small_graph(transform.shape[0])
    if few or isinstance(transform, Dense | Picker):
        return cov
    return rules.fixed_rows(cov, None) or cov


def as_design(
    H: MatrixLike | None, dtype: np.dtype, n: int, precise: bool
) -> tuple[Operator, Guard]:
    if H is None:
        return Picker(Rows(n), jnp.dtype(dtype)), 1.0
    if isinstance(H, slice) or (not is_operator(H) and real_array(H, "H").ndim == 1):
        rows, valid = as_rows(H, "H", n, repeats=True)
        return Picker(rows, jnp.dtype(dtype)), valid
    return as_map(H, "H", dtype, n, precise), 1.0


def _less_the_cast_of(
    H: Array | np.ndarray, loc: Array | np.ndarray, y: Precise
) -> Precise:
    """A large `loc` would magnify what casting `H` to float32 rounds off."""
    if (
        y.rest is None
        or not isinstance(H, np.ndarray)
        or not isinstance(loc, np.ndarray)
    ):
        return y
    if H.dtype != np.float64 or not loc.any():
        return y
    means = np.broadcast_to(loc, (*loc.shape[:-1], H.shape[1]))
    lost = np.nan_to_num(means @ (H - H.astype(y.rest.dtype)).T, posinf=0, neginf=0)
    return y._replace(rest=y.rest - lost.astype(y.rest.dtype))
