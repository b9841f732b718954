"""A kernel matrix that is evaluated when needed and never stored."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from .._core.factor import Columns, Scalar, Vector
from .._core.inputs import VectorLike, as_array, common_dtype, expect_shape, real_array
from .._core.operator import Operator
from .._core.refusal import checked, require, require_finite
from .._core.selection import Selection
from .._numerics.kernel_product import (
    Kernel,
    kernel_matrix,
    kernel_product,
    symmetric_kernel_product,
)
from .._numerics.kernel_program import KernelProgram, trace_kernel
from .._numerics.roundoff import asymmetry_leeway
from .._numerics.sharding import refuse_explicit_mesh


class KernelOperator(Operator):
    """The matrix `K[i, j] = kernel(X[i], Z[j])`, computed a tile at a time.

    A product with k columns takes O(nmk) time and O((n + m)k) memory, and so does its
    gradient in the points or in any array that the kernel holds or closes over. Wrap
    it in `Iterative` to solve with it; otherwise a solve forms the dense matrix.

    Args:
        kernel: A function or Equinox module that takes two points and gives a scalar,
            or an object with such an `evaluate` method, as tinygp's kernels have.
        X: n points, `(n,)` or `(n, ...)`.
        Z: m more points. The default is `X`, and the kernel must then be symmetric.

    Examples:
        >>> import schurx as sx
        >>> K = sx.KernelOperator(lambda x, z: 1 / (1 + (x - z) ** 2), [0, 1, 2])
        >>> K.mv([1, 0, 0]).tolist()
        [1.0, 0.5, 0.2]
    """

    program: KernelProgram = eqx.field(static=True)
    parameters: tuple[Array, ...]
    X: Float[Array, "n ..."]
    Z: Float[Array, "m ..."] | None
    scale: Scalar
    """Multiplies every entry, and sets the dtype."""
    point_ndim: int = eqx.field(static=True)
    swapped: bool = eqx.field(static=True)
    """Whether the kernel takes the column's point first, as it does in a transpose."""

    def __init__(self, kernel: Callable, X: VectorLike, Z: VectorLike | None = None):
        kernel = getattr(kernel, "evaluate", kernel)
        if not callable(kernel):
            raise TypeError(
                f"`kernel` is a {type(kernel).__name__}, but it needs to be a function "
                "of two points."
            )
        dtype = common_dtype(X, Z)
        self.X, intact = _as_points(X, "X", dtype, None)
        point = jax.ShapeDtypeStruct(self.X.shape[1:], dtype)
        expect_shape(self.X.shape, (None, *point.shape), "X")
        self.Z = None
        if Z is not None:
            self.Z, also = _as_points(Z, "Z", dtype, (None, *point.shape))
            intact *= also
        refuse_explicit_mesh(self.X, "X")
        self.program, self.parameters, value = trace_kernel(kernel, point, point)
        if value.size != 1 or jnp.issubdtype(value.dtype, jnp.complexfloating):
            raise ValueError(
                f"`kernel` gave {value.dtype} of shape {value.shape} for two points of "
                f"shape {point.shape}, but it needs to give one real number."
            )
        self.point_ndim, self.swapped = point.ndim, False
        valid = intact * _verify(self.program, self.parameters, self.X, self.Z)
        self.scale = valid.astype(jnp.promote_types(dtype, value.dtype))

    @property
    def _column_points(self) -> Float[Array, "m ..."]:
        return self.X if self.Z is None else self.Z

    @property
    def shape(self) -> tuple[int, int]:
        axis = -1 - self.point_ndim
        return self.X.shape[axis], self._column_points.shape[axis]

    @property
    def dtype(self) -> np.dtype:
        return self.scale.dtype

    @property
    def symmetric(self) -> bool:
        return self.Z is None

    def is_batched(self) -> bool:
        return self.scale.ndim > 0

    def _kernel(self) -> Kernel:
        def kernel(x: Array, z: Array) -> Scalar:
            points = (z, x) if self.swapped else (x, z)
            return self.program(self.parameters, *points).astype(self.dtype)

        return kernel

    def _replace(self, **changes: Any) -> "KernelOperator":
        # Not through `__init__`, which would trace and check the kernel again.
        new = object.__new__(KernelOperator)
        for name, value in {**vars(self), **changes}.items():
            object.__setattr__(new, name, value)
        return new

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        return _product(self, x)

    def transpose(self) -> Operator:
        if self.Z is None:
            return self
        return self._replace(X=self.Z, Z=self.X, swapped=not self.swapped)

    def diagonal(self) -> Vector:
        size = min(self.shape)
        pairs = self.X[:size], self._column_points[:size]
        return self.scale * jax.vmap(self._kernel())(*pairs)

    def block(self, rows: Selection, columns: Selection) -> Float[Array, "r c"]:
        return _entries(self, rows.take(self.X), columns.take(self._column_points))

    def submatrix(self, rows: Selection, columns: Selection) -> Operator:
        principal = rows is columns and self.Z is None
        Z = None if principal else columns.take(self._column_points)
        return self._replace(X=rows.take(self.X), Z=Z)

    def scaled(self, scalar: Scalar) -> Operator:
        return self._replace(scale=scalar * self.scale)

    def astype(self, dtype: DTypeLike) -> Operator:
        # The program was traced for the points' own type.
        return self._replace(scale=self.scale.astype(dtype))

    def plan(self) -> str:
        return f"{super().plan()}; wrap it in `Iterative` to stay matrix-free"


def _as_points(
    value: VectorLike, name: str, dtype: np.dtype, shape: tuple | None
) -> tuple[Array, Scalar | float]:
    """Float points, and a guard against integers that the conversion would move."""
    given = real_array(value, name)
    points = as_array(given, name, dtype, shape)
    if not jnp.issubdtype(given.dtype, jnp.integer):
        return points, 1.0
    return points, require(
        given.astype(dtype).astype(given.dtype) == given,
        f"`{name}` holds integers too large for {dtype}, as timestamps can be. "
        "Subtract an origin first.",
    )


@jax.jit
def _product(K: KernelOperator, x: Columns) -> Float[Array, "m k"]:
    if K.Z is None:
        return K.scale * symmetric_kernel_product(K._kernel(), K.X, x)
    return K.scale * kernel_product(K._kernel(), K.X, K.Z, x)


@jax.jit
def _entries(K: KernelOperator, X: Array, Z: Array) -> Float[Array, "r c"]:
    coordinates, kernel = math.prod(X.shape[1:]), K._kernel()
    if coordinates <= 16 or len(X) * Z.size <= 2**22:
        return K.scale * kernel_matrix(kernel, X, Z)
    # All pairs at once would hold every coordinate of each.
    row = jax.checkpoint(lambda x: kernel_matrix(kernel, x[None], Z)[0])
    return K.scale * lax.map(row, X, batch_size=-(-len(X) // coordinates))


@checked
def _verify(
    program: KernelProgram, parameters: tuple[Array, ...], X: Array, Z: Array | None
) -> Scalar:
    valid = require_finite(X, "X")
    if Z is not None:
        return valid * require_finite(Z, "Z")
    # Products use each tile for its transpose too, which would hide an asymmetry.
    some = jnp.take(X, np.linspace(0, len(X) - 1, min(len(X), 32), dtype=int), axis=0)
    entries = kernel_matrix(functools.partial(program, parameters), some, some)
    entries = entries.astype(jnp.promote_types(entries.dtype, X.dtype))
    bound = asymmetry_leeway(X.dtype) * jnp.max(jnp.abs(entries), initial=0)
    return valid * require(
        jnp.abs(entries - entries.T) <= bound,
        "`kernel` gives NaN or infinity, or is not symmetric in its two points. For "
        "an asymmetric kernel, pass the points as `Z` too.",
    )
