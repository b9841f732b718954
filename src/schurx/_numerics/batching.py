"""Control over how work is grouped: chunks, rare branches and single kernels."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Bool, Int

T = TypeVar("T")

CHUNK_ENTRIES = 2**24


def map_chunks(
    function: Callable[[Int[Array, " c"]], Array], index: Int[Array, " k"], height: int
) -> Array:
    """`function(index)` a chunk at a time, when each index needs `height` numbers.

    The first axis of the result follows the index.
    """
    count = len(index)
    chunks = -(-count * height // CHUNK_ENTRIES)
    if chunks <= 1 or count == 1:
        return function(index)
    width = -(-count // chunks)
    padded = jnp.pad(index, (0, -count % width), mode="edge").reshape(-1, width)
    result = lax.map(jax.checkpoint(function), padded)
    return result.reshape(-1, *result.shape[2:])[:count]


def rarely(
    needed: Bool[Array, ""], careful: Callable[[], T], quick: Callable[[], T]
) -> T:
    """Run `careful` if any member of a batch needs it, and `quick` otherwise.

    A plain `cond` would run both under `vmap`.
    """
    if not isinstance(needed, jax.core.Tracer):
        return careful() if needed else quick()
    return lax.cond(eqxi.unvmap_any(needed), careful, quick)


def as_one_kernel(function: Callable[..., T]) -> Callable[..., T]:
    """Ask XLA's CPU backend to compile a small function of arrays as one kernel.

    Launching each fused operation apart costs ten times the arithmetic of a Kalman
    step. Such a kernel can hold no scatter, sort or LAPACK call. Batching and
    differentiation may add those, so both go back to the ordinary function.
    """
    plain = jax.jit(function)

    def marked(*args: Any) -> T:
        return set_xla_metadata(
            plain(*args), xla_cpu_small_call="true", inlineable="false"
        )

    @custom_vmap
    def unbatched(*args: Any) -> T:
        return lax.platform_dependent(*args, cpu=marked, default=plain)

    @unbatched.def_vmap
    def batched(size: int, is_batched: list, *args: Any) -> tuple:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
        result = jax.vmap(plain, axes, axis_size=size)(*args)
        return result, jax.tree.map(lambda _: True, result)

    fused = jax.custom_jvp(lambda *args: unbatched(*args))
    fused.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return fused
