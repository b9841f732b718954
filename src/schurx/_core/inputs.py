"""Turn what users hold into arrays and operators, or say why not."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from .arrays import on_host, real_array
from .general import promise
from .operator import Operator
from .refusal import HAS_GAPS, is_traced

MatrixLike = Any
"""An array, nested lists, a lineax operator, or a SciPy or BCOO sparse matrix."""

VectorLike = Any
"""A JAX, NumPy or pandas array, or a list."""

_TOO_MANY_AXES = {
    1: " Flatten a grid or a column with `.ravel()`.",
    2: " Unpack a list of factors with `*`.",
}


def common_dtype(*inputs: Any) -> np.dtype:
    """The widest float type among the inputs. Lists and integers take any."""
    floats = [
        jax.dtypes.canonicalize_dtype(dtype)
        for dtype in map(_own_dtype, inputs)
        if dtype is not None and jnp.issubdtype(dtype, jnp.floating)
    ]
    if not floats:
        return jax.dtypes.canonicalize_dtype(float)
    return max(np.dtype(np.float32), *floats, key=lambda dtype: dtype.itemsize)


def _own_dtype(value: Any) -> np.dtype | None:
    if isinstance(value, jax.Array):
        return None if value.weak_type else value.dtype  # type: ignore[attr-defined]
    if isinstance(value, lx.DiagonalLinearOperator):  # Its structure takes a trace.
        return jnp.result_type(*jax.tree.leaves(value))
    if isinstance(value, lx.AbstractLinearOperator) and not isinstance(value, Operator):
        return jnp.result_type(*jax.tree.leaves(value.out_structure()))
    if hasattr(value, "__array__") and not isinstance(value, Operator):
        return on_host(value).dtype
    return getattr(value, "dtype", None)


def as_array(
    value: Any,
    name: str,
    dtype: DTypeLike | None = None,
    shape: tuple[int | None, ...] | None = None,
) -> Float[Array, "..."]:
    """A real JAX array. None in `shape` allows any length."""
    array = real_array(value, name)
    if shape is not None:
        expect_shape(array.shape, shape, name)
    dtype = common_dtype(value) if dtype is None else dtype
    if _is_narrowed(array, dtype):
        _refuse_out_of_range(np.asarray(array), name)
    if isinstance(array, np.ndarray):
        # `jnp.asarray` would compile for each shape, and may not copy.
        with np.errstate(over="ignore"):
            return jax.device_put(array.astype(dtype))
    ready = array.dtype == dtype and not array.weak_type
    return array if ready else array.astype(dtype)


def _is_narrowed(array: Array | np.ndarray, dtype: DTypeLike) -> bool:
    """Whether float64 numbers or wide integers on the host are about to be rounded."""
    return isinstance(array, np.ndarray) and array.itemsize > jnp.dtype(dtype).itemsize


def _refuse_out_of_range(array: np.ndarray, name: str) -> None:
    limits = np.finfo(np.float32)
    largest = np.max(np.abs(array), initial=0, where=np.isfinite(array))
    if largest > limits.max or 0 < largest < limits.tiny:
        raise ValueError(
            f"`{name}` holds numbers of size {largest:.0e}, which the cast to float32 "
            "would lose. Change their units, or set `jax_enable_x64`."
        )


class Precise(NamedTuple):
    """Values, and what casting them to float32 rounded off.

    A difference of nearby values would otherwise lose digits that the caller gave.
    """

    value: Array
    rest: Array | None

    @classmethod
    def of(
        cls, value: Any, name: str, dtype: DTypeLike, shape: tuple | None
    ) -> "Precise":
        given = real_array(value, name)
        array = as_array(given, name, dtype, shape)
        if not _is_narrowed(given, dtype):
            return cls(array, None)
        finite = np.where(np.isfinite(given), given, 0)
        return cls(array, jax.device_put((finite - finite.astype(dtype)).astype(dtype)))

    def minus(self, other: "Precise") -> Array:
        difference = self.value - other.value
        if self.rest is None and other.rest is None:
            return difference
        # XLA would add constants in its own order, and round the rest off again.
        difference = lax.optimization_barrier(difference)
        difference = difference if self.rest is None else difference + self.rest
        return difference if other.rest is None else difference - other.rest

    def map(self, function: Callable[[Array], Array]) -> "Precise":
        return jax.tree.map(function, self)


def expect_shape(
    actual: tuple[int, ...], needed: tuple[int | None, ...], name: str
) -> None:
    if len(actual) != len(needed) or any(
        want not in (None, have) for have, want in zip(actual, needed, strict=True)
    ):
        free = all(want is None for want in needed) and needed
        wanted = (
            f"to be {len(needed)}-D" if free else str(needed).replace("None", "any")
        )
        hint = _TOO_MANY_AXES.get(len(needed), "") + " For a batch, use `jax.vmap`."
        advice = hint if len(actual) > len(needed) else ""
        raise ValueError(f"`{name}` has shape {actual}, but it needs {wanted}.{advice}")


@functools.singledispatch
def convert(value: Any, name: str, dtype: np.dtype) -> Operator:
    """Make an `Operator` of a matrix. Each kind of matrix registers its own way."""
    raise NotImplementedError


@convert.register(Operator)
def _convert_operator(value: Operator, name: str, dtype: np.dtype) -> Operator:
    value.refuse_batch(f"`{name}`")
    return value if value.dtype == dtype else value.astype(dtype)


def is_operator(value: Any) -> bool:
    """Whether `value` is a matrix that is not held as a plain array."""
    return convert.dispatch(type(value)) is not convert.dispatch(object)


def as_operator(
    value: MatrixLike,
    name: str,
    dtype: DTypeLike | None = None,
    shape: tuple[int | None, int | None] = (None, None),
) -> Operator:
    """Any matrix as an `Operator`, with lineax algebra simplified by the rules."""
    dtype = common_dtype(value) if dtype is None else jnp.dtype(dtype)
    operator = convert(value, name, dtype)
    expect_shape(operator.shape, shape, name)
    return operator


def as_square(
    value: MatrixLike, name: str, dtype: DTypeLike | None = None, n: int | None = None
) -> Operator:
    operator = as_operator(value, name, dtype, (n, n))
    if operator.shape[0] != operator.shape[1]:
        raise ValueError(f"`{name}` has shape {operator.shape}, but it must be square.")
    return operator


def as_covariance(
    value: MatrixLike, name: str, dtype: DTypeLike | None = None, n: int | None = None
) -> Operator:
    """A square operator that the caller has promised is positive semidefinite."""
    return promise(as_square(value, name, dtype, n))


def as_vectors(value: VectorLike, name: str, dtype: DTypeLike, n: int) -> Precise:
    """Vectors of length n, whose leading axes are a batch."""
    given = real_array(value, name)
    if given.shape[-1:] != (n,):
        advice = _TOO_MANY_AXES[1] if given.size == n and given.ndim else ""
        raise ValueError(
            f"`{name}` has shape {given.shape}, but it needs ({n},), after the axes of "
            f"any batch.{advice}"
        )
    return Precise.of(given, name, dtype, None)


def as_data(
    value: VectorLike,
    name: str,
    dtype: DTypeLike,
    n: int,
    advice: str,
    keep: Any = None,
) -> Precise:
    """`as_vectors`. A gap in data on the host is refused before anything compiles."""
    given = real_array(value, name)
    data = as_vectors(given, name, dtype, n)
    if isinstance(given, np.ndarray) and not np.isfinite(given).all():
        refuse = not is_traced((data, keep))
        if refuse and np.any(~np.isfinite(given) & np.asarray(keep is None or keep)):
            raise ValueError(HAS_GAPS.format(name, advice))
    return data


def as_mean(
    loc: VectorLike, name: str, dtype: DTypeLike, n: int, batch: bool = False
) -> Precise:
    """A scalar stands for n equal entries."""
    given = real_array(loc, name)
    if given.ndim == 0:
        given = (np if isinstance(given, np.ndarray) else jnp).broadcast_to(given, (n,))
    if batch:
        return as_vectors(given, name, dtype, n)
    return Precise.of(given, name, dtype, (n,))


def as_gaussian(
    loc: VectorLike,
    cov: MatrixLike,
    dtype: DTypeLike,
    prefix: str = "",
    *,
    batch: bool = False,
) -> tuple[Precise, Operator]:
    operator = as_covariance(cov, f"{prefix}cov", dtype)
    return as_mean(loc, f"{prefix}loc", dtype, operator.shape[0], batch), operator


def batch_of(loc: Precise, data: Precise, name: str) -> tuple[int, ...]:
    """The leading axes of the means and the data together."""
    ours, theirs = loc.value.shape[:-1], data.value.shape[:-1]
    try:
        return np.broadcast_shapes(ours, theirs)
    except ValueError:
        raise ValueError(
            f"`loc` is a batch of shape {ours}, but `{name}` is one of shape {theirs}."
        ) from None
