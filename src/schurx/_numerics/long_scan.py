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
from .promotion import custom_jvp

# For larger matrices a library's products repay their launch.
_MOST_ENTRIES = 22**2


def long_scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    start: Any,
    inputs: Any,
    length: int,
    reverse: bool = False,
) -> Any:
    """What `lax.scan` stacks. An input of length 1 is the same at every step.

    Steps whose inputs are zeros may follow the last, and must do no harm. An input that
    is one short ends in a zero too. It is read in place, so it cannot be transposed.
    """
    leaves, structure = jax.tree.flatten(inputs)
    varying = [i for i, x in enumerate(leaves) if len(x) != 1]
    first = [
        jax.ShapeDtypeStruct(leaves[i].shape[1:], leaves[i].dtype) for i in varying
    ]
    entries = max((x.size for x in jax.tree.leaves([start, first])), default=0)
    fused = jax.default_backend() == "cpu" and entries <= _MOST_ENTRIES

    def one(state: Any, given: list[Array]) -> tuple[Any, Any]:
        own = dict(zip(varying, given, strict=True))
        now = [own[i] if i in own else x[0] for i, x in enumerate(leaves)]
        with loops.in_one_kernel(fused):
            return step(state, jax.tree.unflatten(structure, now))

    types = jax.tree.leaves([first, jax.eval_shape(one, start, first)])
    largest = max(math.prod(x.shape) * x.dtype.itemsize for x in types)
    count = -(-length // max(KERNEL_BYTES // 2 // max(largest, 1), 1))
    # A divisor saves a copy.
    count = next((k for k in range(count, 2 * count) if length % k == 0), count)
    width = -(-length // count)
    count = -(-length // width)

    def in_chunks(x: Array) -> Array:
        return _padded(x, count * width).reshape(count, width, *x.shape[1:])

    def chunk(state: Any, given: tuple) -> tuple[Any, Any]:
        index, copies = given
        own = [
            _in_place(leaves[i], copy, index, count)
            if count > 1 and len(leaves[i]) < length
            else copy
            for i, copy in zip(varying, copies, strict=True)
        ]
        return lax.scan(one, state, own, width, reverse)

    chunks = jnp.arange(count), [in_chunks(leaves[i]) for i in varying]
    body = jax.checkpoint(chunk, prevent_cse=False) if count > 1 else chunk
    outputs = lax.scan(body, start, chunks, count, reverse)[1]
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:length], outputs)


def _padded(x: Array, length: int) -> Array:
    return jnp.pad(x, [(0, length - len(x))] + [(0, 0)] * (x.ndim - 1))


def _in_place(x: Array, copy: Array, index: Array, count: int) -> Array:
    """A chunk of x, for which only derivatives read the padded copy."""
    x, width = lax.stop_gradient(x), len(copy)
    last = _padded(x[(count - 1) * width :], width)
    own = lax.dynamic_slice_in_dim(
        x, index * width, width, allow_negative_indices=False
    )
    return _with_slope_of(copy, jnp.where(index == count - 1, last, own))


@custom_jvp
def _with_slope_of(copy: Array, values: Array) -> Array:
    """The gradient of a slice would be as long as the whole, for every chunk."""
    return values


@_with_slope_of.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _with_slope_of(*primals), tangents[0]
