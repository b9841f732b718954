"""Products with a kernel matrix, one tile at a time."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._numerics.roundoff import precise_matmul
from ..._numerics.sharding import device_count, pad_rows, replicated

Kernel = Callable[[Array, Array], Float[Array, ""]]


def kernel_matrix(
    kernel: Kernel, X: Float[Array, "n ..."], Z: Float[Array, "m ..."]
) -> Float[Array, "n m"]:
    """`kernel(X[i], Z[j])` for every pair."""
    # With the points last, each coordinate is read from consecutive memory.
    row = jax.vmap(kernel, in_axes=(None, -1))
    return jax.vmap(row, in_axes=(-1, None))(
        jnp.moveaxis(X, 0, -1), jnp.moveaxis(Z, 0, -1)
    )


def kernel_product(
    kernel: Kernel,
    X: Float[Array, "n ..."],
    Z: Float[Array, "m ..."],
    V: Float[Array, "m k"],
) -> Float[Array, "n k"]:
    """`kernel_matrix(kernel, X, Z) @ V` in O((n + m) k) memory, backward pass too."""
    n, m, k = len(X), len(Z), V.shape[1]
    if 0 in (n, m, k):
        return kernel_matrix(kernel, X, Z[:0]) @ V[:0]
    side, devices = _tile_side(X), device_count(X, Z, V)
    width, strips = _partition(m, side, devices)
    height, tiles = _partition(n, side * side // width * devices, devices)
    row_blocks = _deal(X, height, tiles, _first(X))

    @jax.checkpoint
    def tile(x: Array, z: Array, v: Array) -> Array:
        return precise_matmul(kernel_matrix(kernel, x, z), v)

    @jax.checkpoint
    def strip(z: Array, v: Array) -> Array:
        z, v = replicated(z), replicated(v)
        return lax.map(lambda x: tile(x, z, v), row_blocks)

    # Padding repeats a real point, where the kernel is finite, with weight zero.
    columns = _deal(Z, width, strips, _first(Z)), _deal(V, width, strips, 0)
    total, _ = lax.scan(
        lambda total, block: (total + strip(*block), None),
        jnp.zeros((tiles, height, k), V.dtype),
        columns,
    )
    return _collect(total, n)


def symmetric_kernel_product(
    kernel: Kernel, X: Float[Array, "n ..."], V: Float[Array, "n k"]
) -> Float[Array, "n k"]:
    """`kernel_product(kernel, X, X, V)`, using each tile for its transpose as well."""
    n = len(X)
    # Across devices the transposes would cost an exchange for every tile.
    if n <= 2 * _tile_side(X) or V.size == 0 or device_count(X, V) > 1:
        return kernel_product(kernel, X, X, V)
    # Among an odd number of blocks in a ring, offsets up to half give each pair once.
    count = -(-n // _tile_side(X)) | 1
    size = -(-n // count)
    points, weights = _deal(X, size, count, _first(X)), _deal(V, size, count, 0)

    # Each step hands the next its columns. Sliced inside the kernel's own loop, they
    # would stop XLA from vectorising it.
    @jax.checkpoint
    def tile(z: Array, step: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        x, u, v, next_z = step
        K = kernel_matrix(kernel, x, z)
        return next_z, (precise_matmul(K, v), precise_matmul(u.T, K).T)

    @jax.checkpoint
    def band(offset: Array) -> Array:
        v, next_z = jnp.roll(weights, -offset, 0), jnp.roll(points, -offset - 1, 0)
        _, (upper, lower) = lax.scan(tile, points[offset], (points, weights, v, next_z))
        return upper + jnp.where(offset > 0, jnp.roll(lower, offset, 0), 0)

    total, _ = lax.scan(
        lambda total, offset: (total + band(offset), None),
        jnp.zeros_like(weights),
        jnp.arange(count // 2 + 1),
    )
    return _collect(total, n)


def _tile_side(X: Array) -> int:
    # A tile should stay in a CPU's cache, but has to be large to fill an accelerator.
    side = 512 if jax.default_backend() == "cpu" else 4096
    # A kernel of many coordinates holds all of them for every pair.
    return max(side // math.isqrt(1 + math.prod(X.shape[1:]) // 8), 16)


def _partition(length: int, limit: int, devices: int) -> tuple[int, int]:
    """Size and count of blocks: a multiple of `devices`, about `limit` at most."""
    count = -(-length // limit)
    return -(-length // (count * devices)) * devices, count


def _first(points: Array) -> Array:
    # A gather sends one row between devices, where a slice would send them all.
    return jnp.take(points, jnp.zeros(1, int), axis=0)


def _deal(rows: Array, size: int, count: int, fill: Array | float) -> Array:
    """Split into `count` blocks of `size` rows, dealt out in turn like cards.

    Every block then takes an equal share from each device that holds rows, so
    all devices work on every tile and only one block is ever gathered.
    """
    padded = pad_rows(rows, size * count, fill)
    return padded.reshape(size, count, *rows.shape[1:]).swapaxes(0, 1)


def _collect(blocks: Float[Array, "count size k"], n: int) -> Float[Array, "n k"]:
    """Undo `_deal`."""
    return blocks.swapaxes(0, 1).reshape(-1, blocks.shape[-1])[:n]
