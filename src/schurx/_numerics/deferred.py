"""A branch in float64 that stays a Python function until the program is compiled.

JAX would differentiate and batch a traced branch outside the `enable_x64` it needs.
Here each transformation wraps the function instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxtyping import Array

Arrays = Sequence[Array]
Function = Callable[[Arrays], Arrays]


def deferred(function: Function, needed: Array, arrays: Arrays, like: Arrays) -> Arrays:
    """`function(arrays)` if it is needed, and otherwise `like`.

    The function must not close over traced values.
    """
    return _deferred_p.bind(
        needed, *arrays, *like, function=function, count=len(arrays)
    )


def moving(tangents: Sequence[Any]) -> list[int]:
    return [
        i
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, SymbolicZero | ad.Zero)
        and tangent.dtype != jax.dtypes.float0
    ]


def at(items: Sequence[Any], places: Sequence[int]) -> list[Any]:
    return [items[i] for i in places]


def put(items: Sequence[Any], places: Sequence[int], new: Sequence[Any]) -> list[Any]:
    changes = dict(zip(places, new, strict=True))
    return [changes.get(i, item) for i, item in enumerate(items)]


def without_dead_code(function: Function, arrays: Arrays) -> Callable:
    """`jit` drops dead code before it lowers a program, and so must we."""
    program = jax.make_jaxpr(function)(arrays)
    wanted = [True] * len(program.out_avals)
    live, _ = partial_eval.dce_jaxpr(program.jaxpr, wanted, instantiate=True)
    return jaxpr_as_fun(ClosedJaxpr(live, program.consts))


def lowered(rule: Callable, context: Any, *operands: Any, **options: Any) -> Any:
    """Under `shard_map`, it no longer matters by now which arrays vary by device."""

    def plain(types: Sequence[Any]) -> list[Any]:
        return [
            jax.core.ShapedArray(x.shape, x.dtype) if x.sharding.mesh.manual_axes else x
            for x in types
        ]

    context = context.replace(
        avals_in=plain(context.avals_in), avals_out=plain(context.avals_out)
    )
    return mlir.lower_fun(rule)(context, *operands, **options)


_deferred_p = Primitive("schurx_deferred")
_deferred_p.multiple_results = True
_deferred_p.def_abstract_eval(lambda _, *types, function, count: types[count:])


def _typed(results: Arrays, like: Arrays) -> Arrays:
    return [x.astype(y.dtype) for x, y in zip(results, like, strict=True)]


def _run(needed: Array, *operands: Array, function: Function, count: int) -> Arrays:
    arrays, like = operands[:count], list(operands[count:])
    run = without_dead_code(lambda arrays: _typed(function(arrays), like), arrays)
    return lax.cond(needed, lambda: run(*arrays), lambda: like)


@_deferred_p.def_impl
def _evaluate(*operands: Array, **options: Any) -> Arrays:
    with jax.disable_jit(False):
        return jax.jit(lambda *xs: _deferred_p.bind(*xs, **options))(*operands)


def _lower(context: Any, *operands: Any, **options: Any) -> Any:
    with jax.enable_x64(True):
        return lowered(_run, context, *operands, **options)


def _jvp(primals: Arrays, tangents: Arrays, *, function: Function, count: int) -> tuple:
    needed, arrays, like = primals[0], primals[1 : 1 + count], primals[1 + count :]
    places = moving(tangents[1 : 1 + count])
    floats = [i for i, x in enumerate(like) if jnp.issubdtype(x.dtype, jnp.floating)]

    def both(arrays: Arrays, dots: Arrays) -> tuple[Arrays, Arrays]:
        return jax.jvp(
            lambda *some: function(put(arrays, places, some)),
            at(arrays, places),
            list(dots),
        )

    def values(arrays: Arrays) -> Arrays:
        # A derivative rule may change the values that it goes with: see `nudge`.
        return both(arrays, [jnp.zeros_like(x) for x in at(arrays, places)])[0]

    def slopes(operands: Arrays) -> Arrays:
        return at(both(operands[:count], operands[count:])[1], floats)

    results = deferred(values, needed, arrays, like)
    usual = [ad.instantiate_zeros(x) for x in at(tangents[1 + count :], floats)]
    moved = deferred(slopes, needed, [*arrays, *at(tangents[1:], places)], usual)
    still = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    return results, put(still, floats, moved)


def _transpose(
    cotangents: Arrays, needed: Array, *operands: Any, function: Function, count: int
) -> list:
    linear = [i for i in range(count) if ad.is_undefined_primal(operands[i])]
    fixed, given = [i for i in range(count) if i not in linear], moving(cotangents)
    zeros = [ad.instantiate_zeros(ad.Zero(x.aval)) for x in at(operands, linear)]
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in zeros]

    def pull_back(known: Arrays) -> Arrays:
        arrays = put([None] * count, fixed, known[: len(fixed)])
        return jax.linear_transpose(
            lambda *some: at(function(put(arrays, linear, some)), given), *types
        )(list(known[len(fixed) :]))

    known = [*at(operands, fixed), *at(cotangents, given)]
    results = deferred(pull_back, needed, known, zeros) if linear else []
    usual = [
        jnp.where(needed, 0, cotangents[i])
        if ad.is_undefined_primal(x) and i in given
        else None
        for i, x in enumerate(operands[count:])
    ]
    return [None, *put([None] * count, linear, results), *usual]


def _batch(
    operands: Arrays, axes: Sequence, *, function: Function, count: int
) -> tuple:
    size = next(
        x.shape[a] for x, a in zip(operands, axes, strict=True) if a is not None
    )
    stacks = [
        jnp.broadcast_to(x, (size, *jnp.shape(x)))
        if axis is None
        else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands[1 + count :], axes[1 + count :], strict=True)
    ]

    def one(operands: Arrays) -> Arrays:
        like = operands[1 + count :]
        pairs = zip(_typed(function(operands[1 : 1 + count]), like), like, strict=True)
        return [jnp.where(operands[0], x, y) for x, y in pairs]

    def each(operands: Arrays) -> Arrays:
        return jax.vmap(one, [list(axes)])(list(operands))

    return deferred(each, jnp.any(operands[0]), operands, stacks), [0] * len(stacks)


mlir.register_lowering(_deferred_p, _lower)
ad.primitive_jvps[_deferred_p] = _jvp
ad.primitive_transposes[_deferred_p] = _transpose
batching.primitive_batchers[_deferred_p] = _batch
