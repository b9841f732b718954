"""Plain arrays from lists, masked arrays, pandas columns and the like."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from .refusal import is_traced

_ADVICE = {
    "M": " Subtract the first date, and divide by a unit of time.",
    "m": " Divide it by a unit of time, such as `np.timedelta64(1, 'D')`.",
}


def on_host(value: Any) -> np.ndarray:
    """In the machine's byte order, and with NaN for what pandas holds as missing."""
    array = np.asarray(value)
    if array.dtype == object and hasattr(value, "to_numpy"):
        columns = value.dtypes if array.ndim > 1 else [value.dtype]
        if all(dtype.kind in "bfiu" for dtype in columns):
            return value.to_numpy(dtype=float, na_value=np.nan)
    return (
        array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    )


def _with_nan_for_masked(value: Any) -> Any:
    if not np.ma.isMaskedArray(value) or not np.ma.is_masked(value):
        return value
    return np.ma.filled(value.astype(np.result_type(value, np.float32)), np.nan)


def plain_array(value: Any, name: str) -> Array | np.ndarray:
    """NumPy unless it is traced, so that concrete values stay concrete under `jit`."""
    if isinstance(value, jax.Array):
        return value
    try:
        value = jax.tree.map(_with_nan_for_masked, value)
        return jnp.asarray(value) if is_traced(value) else on_host(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{name}` is not a regular array: {error}") from error


def real_array(value: Any, name: str) -> Array | np.ndarray:
    """Real numbers of any shape, left on the host if they were there."""
    array = plain_array(value, name)
    kind, numbers = array.dtype.kind, (jnp.floating, jnp.integer)
    if kind in "bfiu" or (
        kind != "m" and any(jnp.issubdtype(array.dtype, each) for each in numbers)
    ):
        return array
    if kind == "O" and array.ndim == 0:
        raise TypeError(f"`{name}` is a {type(value).__name__}, but it needs an array.")
    gaps = kind == "O" and any(entry is None for entry in array.ravel())
    advice = " Mark gaps with NaN, not None." if gaps else _ADVICE.get(kind, "")
    raise TypeError(
        f"`{name}` is a {type(value).__name__} of dtype {array.dtype}, but it needs to "
        f"hold real numbers.{advice}"
    )


def float_array(value: Any, name: str, dtype: DTypeLike) -> Array:
    """Floats as they are, and integers as `dtype`: JAX would wrap those past 2³¹."""
    array = real_array(value, name)
    floating = jnp.issubdtype(array.dtype, jnp.floating)
    return jnp.asarray(array if floating else array.astype(dtype))
