"""A scan over many small steps, at the speed of compiled code.

XLA launches each operation of a loop on its own, which takes far longer than the
arithmetic of a small step. It makes one kernel of the loop only if the arrays that it
walks through are small. So the steps go in chunks, which also bound the memory of a
gradient.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from . import loops
from .batching import KERNEL_BYTES


def long_scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    start: Any,
    inputs: Any,
    length: int,
    reverse: bool = False,
) -> Any:
    """What `lax.scan` stacks. An input of length 1 is the same at every step.

    Steps whose inputs are zeros follow the last, or fill a shorter input. They must do
    no harm.
    """
    leaves, structure = jax.tree.flatten(inputs)
    varying = [i for i, x in enumerate(leaves) if len(x) != 1]

    def one(state: Any, given: list[Array]) -> tuple[Any, Any]:
        own = dict(zip(varying, given, strict=True))
        now = [own[i] if i in own else x[0] for i, x in enumerate(leaves)]
        with loops.in_one_kernel(jax.default_backend() == "cpu"):
            return step(state, jax.tree.unflatten(structure, now))

    first = [
        jax.ShapeDtypeStruct(leaves[i].shape[1:], leaves[i].dtype) for i in varying
    ]
    types = jax.tree.leaves([first, jax.eval_shape(one, start, first)])
    largest = max(math.prod(x.shape) * x.dtype.itemsize for x in types)
    count = -(-length // max(KERNEL_BYTES // 2 // max(largest, 1), 1))
    # A divisor saves a copy.
    count = next((k for k in range(count, 2 * count) if length % k == 0), count)
    width = -(-length // count)

    def in_chunks(x: Array) -> Array:
        widths = [(0, count * width - len(x))] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, widths).reshape(count, width, *x.shape[1:])

    def chunk(state: Any, given: list[Array]) -> tuple[Any, Any]:
        return lax.scan(one, state, given, width, reverse)

    chunks = [in_chunks(leaves[i]) for i in varying]
    body = jax.checkpoint(chunk, prevent_cse=False) if count > 1 else chunk
    outputs = lax.scan(body, start, chunks, count, reverse)[1]
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:length], outputs)
