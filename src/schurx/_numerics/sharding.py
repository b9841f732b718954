"""The few places where XLA's partitioner needs a hint to keep rows on their devices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int


def device_count(*arrays: Array) -> int:
    """How many devices the compiler may spread these arrays over."""
    meshes = [jax.typeof(array).sharding.mesh for array in arrays]
    counts = (math.prod(mesh.shape[axis] for axis in mesh.auto_axes) for mesh in meshes)
    return max(counts, default=1)


def replicated(array: Array) -> Array:
    """A whole copy on each device."""
    if device_count(array) == 1:
        return array
    mesh = jax.typeof(array).sharding.mesh
    return lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec()))


def on_each_device(loop: Callable, batched: Sequence[bool], *arrays: Array) -> Any:
    """Run a loop over a batch on each device's share. XLA would gather the batch."""
    stack = max(
        (array for array, flag in zip(arrays, batched, strict=True) if flag),
        key=device_count,
    )
    devices = device_count(stack)
    if devices == 1 or len(stack) % devices:
        return loop(*arrays)
    mesh = jax.typeof(stack).sharding.mesh
    rows = PartitionSpec(mesh.auto_axes)
    return jax.shard_map(
        loop,
        mesh=mesh,
        in_specs=tuple(rows if flag else PartitionSpec() for flag in batched),
        out_specs=rows,
        axis_names=set(mesh.auto_axes),
        check_vma=False,
    )(*arrays)


def pad_rows(array: Array, length: int, fill: Array | float) -> Array:
    """Add rows of `fill`. `jnp.pad` would gather the whole array for all but zeros."""
    widths = [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1)
    real = jnp.arange(length).reshape(-1, *[1] * (array.ndim - 1)) < len(array)
    return jnp.where(real, jnp.pad(array, widths), fill)


def top_indices(scores: Float[Array, " n"], k: int) -> Int[Array, " k"]:
    """Where the k highest scores are. `lax.top_k` alone would gather them all."""
    devices = device_count(scores)
    if devices == 1 or len(scores) % devices or len(scores) < k * devices:
        return lax.top_k(scores, k)[1]
    mesh = jax.typeof(scores).sharding.mesh
    rows = PartitionSpec(mesh.auto_axes)
    best, index = jax.shard_map(
        lambda share: tuple(lax.top_k(share, k)),
        mesh=mesh,
        in_specs=rows,
        out_specs=rows,
        axis_names=set(mesh.auto_axes),
    )(scores)
    index += jnp.repeat(jnp.arange(devices, dtype=index.dtype), k) * (
        len(scores) // devices
    )
    return index[lax.top_k(best, k)[1]]
