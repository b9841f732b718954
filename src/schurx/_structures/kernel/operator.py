"""A kernel matrix that is evaluated when needed and never stored."""

import functools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ..._core import general
from ..._core.checked import checked
from ..._core.factor import Columns, Need, Scalar, Vector
from ..._core.inputs import Precise, VectorLike, common_dtype, expect_shape, real_array
from ..._core.operator import Operator
from ..._core.refusal import Guard, require, require_finite
from ..._core.rows import Rows
from ..._numerics.roundoff import asymmetry_leeway
from .program import KernelProgram, trace_kernel
from .tiles import Kernel, kernel_matrix, kernel_product, symmetric_kernel_product

MOVED = (
    "Casting `{}` to float32 moves its points far enough to change the kernel, as it "
    "can with timestamps or a length scale in the wrong units. Subtract an origin if "
    "there is one, or set `jax_enable_x64`."
)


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
        rows = _as_points(X, "X", dtype, None)
        point = jax.ShapeDtypeStruct(rows.value.shape[1:], dtype)
        expect_shape(rows.value.shape, (None, *point.shape), "X")
        columns = None if Z is None else _as_points(Z, "Z", dtype, (None, *point.shape))
        self.X, self.Z = rows.value, None if columns is None else columns.value
        self.program, self.parameters, value = trace_kernel(kernel, point, point)
        if value.size != 1 or jnp.issubdtype(value.dtype, jnp.complexfloating):
            raise ValueError(
                f"`kernel` gave {value.dtype} of shape {value.shape} for two points of "
                f"shape {point.shape}, but it needs to give one real number."
            )
        self.point_ndim, self.swapped = point.ndim, False
        valid = _verify(self.program, self.parameters, rows, columns)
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

    def _kernel(self) -> Kernel:
        def kernel(x: Array, z: Array) -> Scalar:
            points = (z, x) if self.swapped else (x, z)
            return self.program(self.parameters, *points).astype(self.dtype)

        return kernel

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        return _product(self, x)

    def transpose(self) -> Operator:
        if self.Z is None:
            return self
        return self.replace(X=self.Z, Z=self.X, swapped=not self.swapped)

    def diagonal(self) -> Vector:
        size = min(self.shape)
        pairs = self.X[:size], self._column_points[:size]
        return self.scale * jax.vmap(self._kernel())(*pairs)

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        return _entries(self, rows.take(self.X), columns.take(self._column_points))

    def submatrix(self, rows: Rows, columns: Rows) -> Operator:
        principal = rows is columns and self.Z is None
        Z = None if principal else columns.take(self._column_points)
        return self.replace(X=rows.take(self.X), Z=Z)

    def scaled(self, scalar: Scalar) -> Operator:
        return self.replace(scale=scalar * self.scale)

    def verify(self, need: Need, rows: Rows) -> Guard:
        if self.Z is not None:
            return super().verify(need, rows)
        # Each tile stands for its transpose too, so it is symmetric whatever it holds.
        return general.verdict(
            need, True, lambda: general.block_is_semidefinite(self, rows)
        )

    def astype(self, dtype: DTypeLike) -> Operator:
        # The program was traced for the points' own type.
        return self.replace(scale=self.scale.astype(dtype))

    def plan(self) -> str:
        return f"{super().plan()}; wrap it in `Iterative` to stay matrix-free"


def _as_points(
    value: VectorLike, name: str, dtype: np.dtype, shape: tuple | None
) -> Precise:
    """Float points, and how far the cast has moved them."""
    given = real_array(value, name)
    points = Precise.of(given, name, dtype, shape)
    if points.rest is not None or not jnp.issubdtype(given.dtype, jnp.integer):
        return points
    moved = given - points.value.astype(given.dtype)
    return points._replace(
        rest=jnp.minimum(jnp.abs(moved), jnp.abs(-moved)).astype(dtype)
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
    program: KernelProgram,
    parameters: tuple[Array, ...],
    rows: Precise,
    columns: Precise | None,
) -> Scalar:
    kernel, X = functools.partial(program, parameters), rows.value
    valid = require_finite(X, "X") * _verify_cast(kernel, rows, "X")
    if columns is not None:
        return (
            valid
            * require_finite(columns.value, "Z")
            * _verify_cast(kernel, columns, "Z")
        )
    # Products use each tile for its transpose too, which would hide an asymmetry.
    some = jnp.take(X, np.linspace(0, len(X) - 1, min(len(X), 32), dtype=int), axis=0)
    entries = kernel_matrix(kernel, some, some)
    entries = entries.astype(jnp.promote_types(entries.dtype, X.dtype))
    bound = asymmetry_leeway(X.dtype) * jnp.max(jnp.abs(entries), initial=0)
    return valid * require(
        jnp.abs(entries - entries.T) <= bound,
        "`kernel` gives NaN or infinity, or is not symmetric in its two points. For "
        "an asymmetric kernel, pass the points as `Z` too.",
    )


def _verify_cast(kernel: Kernel, points: Precise, name: str) -> Guard:
    """Refuse if the kernel falls off within 256 roundings of a point that moved.

    The first step is left out of the comparison, since a nugget falls off at once.
    """
    if points.rest is None:
        return 1.0
    x, spacing = lax.stop_gradient(points.value), jnp.abs(jnp.spacing(points.value))
    step = jnp.where(points.rest == 0, 0, lax.stop_gradient(spacing))
    own, near, far = (jax.vmap(kernel)(x, x + k * step) for k in (0, 1, 256))
    changed = (abs(near - far) > abs(near) / 4) | (abs(near) < abs(own) / 100)
    return require(~changed, MOVED.format(name))
