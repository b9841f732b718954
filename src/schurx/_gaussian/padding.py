"""Spare rows in an eager update, so that it is not compiled for each count of data."""

import jax
import numpy as np
from jaxtyping import Array

from .._core.dense import Dense
from .._core.diagonal import Diagonal
from .._core.picker import Picker
from .._core.rows import Rows
from .._numerics import sizes
from .model import Model


def padded(model: Model) -> Model:
    """With unseen rows in front, so that nearby numbers of readings share a program.

    For concrete arguments only. Later readings take the place of those rows.
    """
    design, noise, (m, n) = model.design, model.noise, model.design.shape
    roomy = model.cov._with_room(design)
    if roomy is not None:
        return model._replace(cov=roomy)
    listed = isinstance(design, Picker) and design.rows.index is not None
    independent = noise is None or isinstance(noise, Diagonal)
    extra = sizes.padded_readings(m, n) - m
    stored = isinstance(design, Dense) and design.shift is None
    if not (listed or stored) or not independent or model.cov._subtracts() or extra < 0:
        return model

    def longer(x: Array, fill: float = 0, axis: int = -1) -> np.ndarray:
        shape = list(x.shape)
        shape[axis] = extra
        return np.concatenate([np.full(shape, fill, x.dtype), x], axis)

    if isinstance(design, Picker):
        index, unique = np.asarray(design.rows.index), design.rows.unique
        spare = np.setdiff1d(np.arange(m + extra), index) if unique else np.zeros(extra)
        index = np.concatenate([spare[:extra].astype(index.dtype), index])
        design = design.replace(rows=Rows(n, index, unique=unique))  # type: ignore[arg-type]
    else:
        design = jax.tree.map(
            lambda x: jax.device_put(longer(x, axis=0)), design.replace(declared=False)
        )
    if isinstance(noise, Diagonal):
        values = (
            noise.values if noise.uniform else jax.device_put(longer(noise.values, 1))
        )
        noise = noise.replace(values=values, size=m + extra)
    seen = np.ones(m, bool) if model.mask.keep is None else model.mask.keep
    mask, data = Rows.where(longer(seen)), model.data.map(longer)  # type: ignore[arg-type]
    return model._replace(design=design, data=data, noise=noise, mask=mask)
