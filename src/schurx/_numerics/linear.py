"""A linear map that `jax.linear_transpose` takes, though its checks read its input."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from .arguments import arrays_of, at, jvp_at, moving
from .programs import opened

Map = Callable[[Any, Array], Array]


def linear(apply: Map, transposed: Map, matrix: Any, x: Array) -> Array:
    """`apply(matrix, x)`. Only a transposition calls `transposed`."""
    leaves, rebuilt = arrays_of(matrix)
    traced = jax.make_jaxpr(functools.partial(apply, matrix))(x)
    count, program = len(traced.consts), opened(traced)

    def forward(*operands: Array) -> Array:
        return jax.core.eval_jaxpr(program, [], *operands[:count], operands[-1])[0]

    def backward(*operands: Array) -> Array:
        return transposed(rebuilt(operands[count:-1]), operands[-1])

    return _linear_p.bind(
        *traced.consts, *leaves, x, forward=forward, backward=backward
    )


def _jvp(
    primals: Sequence, tangents: Sequence, *, forward: Callable, **_: Any
) -> tuple:
    places = moving(tangents)
    return jvp_at(lambda xs: forward(*xs), primals, places, at(tangents, places))


def _transpose(cotangent: Any, *operands: Any, backward: Callable, **_: Any) -> list:
    *known, _ = operands
    return [*[None] * len(known), backward(*known, ad.instantiate_zeros(cotangent))]


def _batch(
    operands: Sequence, axes: Sequence, *, forward: Callable, backward: Callable
) -> tuple:
    *known, axis = axes

    def pull_back(*operands: Array) -> Array:
        pulled = jax.vmap(backward, (*known, 0), axis or 0)(*operands)
        return pulled.sum(0) if axis is None else pulled

    push = jax.vmap(forward, tuple(axes))
    return _linear_p.bind(*operands, forward=push, backward=pull_back), 0


def _forward(*operands: Array, forward: Callable, **_: Any) -> Array:
    return forward(*operands)


def _type(*types: Any, forward: Callable, **_: Any) -> Any:
    return jax.make_jaxpr(forward)(*types).out_avals[0]


_linear_p = Primitive("schurx_linear")
_linear_p.def_impl(_forward)
_linear_p.def_abstract_eval(_type)
mlir.register_lowering(_linear_p, mlir.lower_fun(_forward, multiple_results=False))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
