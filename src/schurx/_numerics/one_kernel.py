"""A small function as a single CPU kernel.

XLA compiles a small loop as one piece of machine code, so the function is put in a loop
that runs once. A derivative or a batch is not small, and takes the plain function.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from . import loops
from .deferred import (
    Arrays,
    Function,
    at,
    lowered,
    moving,
    put,
    without_dead_code,
)


def as_one_kernel(function: Function, arrays: Arrays, types: Sequence[Any]) -> Arrays:
    """`function(arrays)`, of these types. It must not close over traced values."""
    return _kernel_p.bind(
        *arrays, function=function, types=tuple(types), x64=jax.enable_x64.value
    )


_kernel_p = Primitive("schurx_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_abstract_eval(lambda *_, types, **options: types)
_kernel_p.def_impl(lambda *arrays, function, **options: function(arrays))


def _in_a_loop(*arrays: Array, function: Function, types: tuple, x64: bool) -> Arrays:
    run = without_dead_code(function, arrays)

    # The barriers keep XLA from seeing that the loop runs once, and emptying it.
    def once(state: tuple) -> tuple:
        pending, same = lax.optimization_barrier((state[0], arrays))
        return ~pending, run(*same)

    blank = [jnp.zeros(x.shape, x.dtype) for x in types]
    start = lax.optimization_barrier(True), blank
    return lax.while_loop(lambda state: state[0], once, start)[1]


def _lower(context: Any, *operands: Any, **options: Any) -> Any:
    with jax.enable_x64(options["x64"]), loops.in_one_kernel(True):
        return lowered(_in_a_loop, context, *operands, **options)


def _jvp(arrays: Arrays, tangents: Arrays, *, function: Function, **_: Any) -> tuple:
    places = moving(tangents)
    results, slopes = jax.jvp(
        lambda *some: function(put(arrays, places, some)),
        at(arrays, places),
        at(tangents, places),
    )
    still = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    return results, put(still, moving(slopes), at(slopes, moving(slopes)))


def _batch(arrays: Arrays, axes: Sequence, *, function: Function, **_: Any) -> tuple:
    results = jax.vmap(function, [list(axes)])(list(arrays))
    return results, [0] * len(results)


mlir.register_lowering(_kernel_p, _lower)
ad.primitive_jvps[_kernel_p] = _jvp
batching.primitive_batchers[_kernel_p] = _batch
