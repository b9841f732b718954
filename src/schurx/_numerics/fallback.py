"""A second computation that runs only where the first has failed, under any transform.

`lax.cond` will not do. Its derivative would mix the first computation's NaN into the
second's gradient, and JAX would differentiate and compile the second outside the
`enable_x64` that it needs. So the second stays a Python function, which each
transformation wraps, until the program is compiled.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxtyping import Array, Bool

Arrays = Sequence[Array]
Function = Callable[[Arrays], Arrays]


def or_else(
    first: Callable[[Arrays], tuple[Arrays, Bool[Array, ""]]],
    second: Function,
    arrays: Arrays,
) -> Arrays:
    """The results of `first`, or those of `second` if `first` says that it failed.

    Each member of a batch gets its own. `second` must not close over traced values.
    """

    def run(*arrays: Array) -> Arrays:
        results, failed = first(arrays)
        return _chosen(failed, _deferred(second, failed, arrays, results), results)

    def run_jvp(arrays: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        moving = _moving(tangents)
        # A higher derivative also reaches the arrays through this one's residuals.
        shielded = shield(*arrays)
        results, slope, failed = jax.linearize(
            lambda *some: first(_with(shielded, moving, some)),
            *_at(shielded, moving),
            has_aux=True,
        )
        slopes = slope(*_unless(failed, _at(tangents, moving)))
        again, slopes_again = jax.jvp(
            lambda *some: _deferred(
                second, failed, _with(arrays, moving, some), results
            ),
            _at(arrays, moving),
            _at(tangents, moving),
        )
        return _chosen(failed, again, results), _chosen(failed, slopes_again, slopes)

    def shield_jvp(arrays: Arrays, tangents: Arrays) -> tuple:
        failed, moving = first(lax.stop_gradient(arrays))[1], _moving(tangents)
        stopped = _unless(failed, _at(tangents, moving))
        return shield(*arrays), _with(tangents, moving, stopped)

    function, shield = jax.custom_jvp(run), jax.custom_jvp(lambda *arrays: [*arrays])
    function.defjvp(run_jvp, symbolic_zeros=True)
    shield.defjvp(shield_jvp, symbolic_zeros=True)
    return function(*arrays)


def _chosen(failed: Array, again: Arrays, results: Arrays) -> Arrays:
    return [
        result
        if result.dtype == jax.dtypes.float0
        else jnp.where(failed, other, result)
        for other, result in zip(again, results, strict=True)
    ]


def _unless(failed: Array, tangents: Arrays) -> Arrays:
    # Transposed, this stops a NaN cotangent, which a product with zero would not.
    return [jnp.where(failed, 0, tangent) for tangent in tangents]


def _moving(tangents: Sequence[Any]) -> list[int]:
    return [
        i
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, SymbolicZero | ad.Zero)
        and tangent.dtype != jax.dtypes.float0
    ]


def _at(items: Sequence[Any], places: Sequence[int]) -> list[Any]:
    return [items[i] for i in places]


def _with(items: Sequence[Any], places: Sequence[int], new: Sequence[Any]) -> list[Any]:
    changes = dict(zip(places, new, strict=True))
    return [changes.get(i, item) for i, item in enumerate(items)]


def _deferred(
    function: Function, needed: Array, arrays: Arrays, like: Arrays
) -> Arrays:
    """`function(arrays)` if it is needed, and otherwise zeros of the same types."""
    like = lax.stop_gradient(like)
    return _deferred_p.bind(
        needed, *arrays, *like, function=function, count=len(arrays)
    )


_deferred_p = Primitive("schurx_fallback")
_deferred_p.multiple_results = True
_deferred_p.def_abstract_eval(lambda _, *types, function, count: types[count:])


def _run(needed: Array, *operands: Array, function: Function, count: int) -> Arrays:
    arrays, like = operands[:count], operands[count:]

    def results(arrays: Arrays) -> Arrays:
        return [x.astype(y.dtype) for x, y in zip(function(arrays), like, strict=True)]

    # `jit` drops dead code before it lowers a program, and so must we.
    program = jax.make_jaxpr(results)(arrays)
    needed_part, _ = partial_eval.dce_jaxpr(
        program.jaxpr, [True] * len(like), instantiate=True
    )
    return lax.cond(
        needed,
        lambda: jaxpr_as_fun(ClosedJaxpr(needed_part, program.consts))(*arrays),
        lambda: [jnp.zeros(y.shape, y.dtype) for y in like],
    )


@_deferred_p.def_impl
def _evaluate(*operands: Array, **options: Any) -> Arrays:
    return jax.jit(lambda *operands: _deferred_p.bind(*operands, **options))(*operands)


def _lower(context: Any, *operands: Any, **options: Any) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(_run, multiple_results=True)(
            context, *operands, **options
        )


def _jvp(primals: Arrays, tangents: Arrays, *, function: Function, count: int) -> tuple:
    needed, arrays, like = primals[0], primals[1 : 1 + count], primals[1 + count :]
    moving = _moving(tangents[1 : 1 + count])
    floats = [i for i, x in enumerate(like) if jnp.issubdtype(x.dtype, jnp.floating)]

    def both(arrays: Arrays, dots: Arrays) -> tuple[Arrays, Arrays]:
        return jax.jvp(
            lambda *some: function(_with(arrays, moving, some)),
            _at(arrays, moving),
            list(dots),
        )

    def values(arrays: Arrays) -> Arrays:
        # A derivative rule may change the values that it goes with: see `nudge`.
        return both(arrays, [jnp.zeros_like(x) for x in _at(arrays, moving)])[0]

    def slopes(operands: Arrays) -> Arrays:
        return _at(both(operands[:count], operands[count:])[1], floats)

    results = _deferred(values, needed, arrays, like)
    dots = _at(tangents[1:], moving)
    still = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    moved = _deferred(slopes, needed, [*arrays, *dots], _at(like, floats))
    return results, _with(still, floats, moved)


def _transpose(
    cotangents: Arrays, needed: Array, *operands: Any, function: Function, count: int
) -> list:
    arrays = operands[:count]
    linear = [i for i, x in enumerate(arrays) if ad.is_undefined_primal(x)]
    like = [ad.instantiate_zeros(ad.Zero(x.aval)) for x in _at(arrays, linear)]

    def pulled_back(operands: Arrays) -> Arrays:
        arrays = operands[:count]
        return jax.linear_transpose(
            lambda *some: list(function(_with(arrays, linear, some))),
            *_at(arrays, linear),
        )(list(operands[count:]))

    known = [*_with(arrays, linear, like), *map(ad.instantiate_zeros, cotangents)]
    results = _deferred(pulled_back, needed, known, like)
    return [None, *_with([None] * len(operands), linear, results)]


def _batch(
    operands: Arrays, axes: Sequence, *, function: Function, count: int
) -> tuple:
    size = next(
        x.shape[a] for x, a in zip(operands, axes, strict=True) if a is not None
    )
    like = [
        jnp.broadcast_to(x, (size, *x.shape))
        if axis is None
        else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands[1 + count :], axes[1 + count :], strict=True)
    ]

    def each(arrays: Arrays) -> Arrays:
        return jax.vmap(function, [list(axes[1 : 1 + count])], axis_size=size)(
            [*arrays]
        )

    results = _deferred(each, jnp.any(operands[0]), operands[1 : 1 + count], like)
    return results, [0] * len(results)


mlir.register_lowering(_deferred_p, _lower)
ad.primitive_jvps[_deferred_p] = _jvp
ad.primitive_transposes[_deferred_p] = _transpose
batching.primitive_batchers[_deferred_p] = _batch
