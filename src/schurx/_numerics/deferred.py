"""A part of a program that stays a Python function until the program is compiled.

Each transformation wraps the function instead of tracing it. So its derivatives are
compiled in the same `Manner` as it is, and keep no residuals but its arguments.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxtyping import Array

from .arguments import (
    Arrays,
    Function,
    at,
    batch_first,
    floating,
    in_axes,
    jvp_at,
    moving,
    put,
)
from .programs import opened
from .promotion import usual_promotion


@dataclasses.dataclass(frozen=True)
class Manner(abc.ABC):
    """How a deferred function is compiled. Its operands are those of `deferred`."""

    matrices: tuple[int, ...]
    """The arguments that a factorisation depends on. A batch shares it if it can."""
    x64: bool = dataclasses.field(
        default_factory=lambda: jax.enable_x64.value, kw_only=True
    )
    """The function is traced late, when the caller's setting may have ended."""

    def context(self) -> AbstractContextManager:
        """Any other settings under which the function is traced and lowered."""
        return nullcontext()

    def run(
        self, needed: Array, compute: Function, arrays: Arrays, like: Arrays
    ) -> Arrays:
        """The control flow that it becomes. The default is always needed."""
        return compute(arrays)

    @abc.abstractmethod
    def batch(self, batch: "Batch") -> tuple[Arrays, Sequence[int]]:
        """The results for every member, and the places of any that all share."""

    def for_slopes(self) -> "Manner":
        """The manner of its derivatives, which have other results."""
        return self


class Batch(NamedTuple):
    operands: Arrays
    batched: list[bool]
    arity: int
    """How many of the operands are the function's arguments."""
    shared: bool
    """Whether its members have their matrices in common."""
    alone: Callable[..., Arrays]
    """Takes the operands of one member."""
    together: Callable[..., Arrays]
    """Takes those of many, and computes for all of them, as plain code."""


def deferred(
    function: Function, manner: Manner, needed: Array, arrays: Arrays, like: Arrays
) -> Arrays:
    """`function(arrays)` if it is needed, and otherwise `like`.

    The function must not close over traced values.
    """
    return _deferred_p.bind(
        needed, *arrays, *like, function=function, manner=manner, count=len(arrays)
    )


def _live(function: Function, arrays: Arrays) -> tuple[Function, list[int]]:
    """The function with no dead code, and the places of the arrays that it takes."""
    traced = jax.make_jaxpr(function)(arrays)
    count = len(traced.consts)
    live, used = partial_eval.dce_jaxpr(opened(traced), [True] * len(traced.out_avals))
    constants = list(itertools.compress(traced.consts, used))

    def run(arrays: Arrays) -> Arrays:
        return jax.core.eval_jaxpr(live, [], *constants, *arrays)

    return run, [i for i, flag in enumerate(used[count:]) if flag]


_deferred_p = Primitive("schurx_deferred")
_deferred_p.multiple_results = True
_deferred_p.def_abstract_eval(lambda _, *types, count, **options: types[count:])


def _typed(results: Arrays, like: Arrays) -> Arrays:
    return [x.astype(y.dtype) for x, y in zip(results, like, strict=True)]


@_deferred_p.def_impl
def _evaluate(*operands: Array, **options: Any) -> Arrays:
    with jax.disable_jit(False):
        return jax.jit(lambda *xs: _deferred_p.bind(*xs, **options))(*operands)


def _lower(
    context: Any, *operands: Any, function: Function, manner: Manner, count: int
) -> Any:
    def run(needed: Array, *operands: Array) -> Arrays:
        arrays, like = list(operands[:count]), list(operands[count:])
        live, used = _live(lambda arrays: _typed(function(arrays), like), arrays)
        return manner.run(needed, live, at(arrays, used), like)

    with jax.enable_x64(manner.x64), manner.context():
        return lower_plainly(run, context, operands)


@usual_promotion()
def lower_plainly(function: Callable, context: Any, operands: Sequence[Any]) -> Any:
    """By now it no longer matters how the types say that arrays lie on a mesh."""

    def plain(types: Sequence[Any]) -> list[Any]:
        return [
            x
            if x.sharding.mesh.are_all_axes_auto
            else jax.core.ShapedArray(x.shape, x.dtype)
            for x in types
        ]

    context = context.replace(
        avals_in=plain(context.avals_in), avals_out=plain(context.avals_out)
    )
    return mlir.lower_fun(function)(context, *operands)


def _jvp(
    primals: Arrays, tangents: Arrays, *, function: Function, manner: Manner, count: int
) -> tuple:
    needed, arrays, like = primals[0], primals[1 : 1 + count], primals[1 + count :]
    places = moving(tangents[1 : 1 + count])
    floats = floating(like)

    def values(arrays: Arrays) -> Arrays:
        # A derivative rule may change the values that it goes with: see `nudge`.
        zeros = [jnp.zeros_like(x) for x in at(arrays, places)]
        return jvp_at(function, arrays, places, zeros)[0]

    def slopes(operands: Arrays) -> Arrays:
        return at(
            jvp_at(function, operands[:count], places, operands[count:])[1], floats
        )

    results = deferred(values, manner, needed, arrays, like)
    usual = [ad.instantiate_zeros(x) for x in at(tangents[1 + count :], floats)]
    moved = deferred(
        slopes, manner.for_slopes(), needed, [*arrays, *at(tangents[1:], places)], usual
    )
    still = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    return results, put(still, floats, moved)


def _transpose(
    cotangents: Arrays,
    needed: Array,
    *operands: Any,
    function: Function,
    manner: Manner,
    count: int,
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
    results = (
        deferred(pull_back, manner.for_slopes(), needed, known, zeros) if linear else []
    )
    usual = [
        jnp.where(needed, 0, cotangents[i])
        if ad.is_undefined_primal(x) and i in given
        else None
        for i, x in enumerate(operands[count:])
    ]
    return [None, *put([None] * count, linear, results), *usual]


@usual_promotion()
def _batch(
    operands: Arrays, axes: Sequence, *, function: Function, manner: Manner, count: int
) -> tuple:
    operands, batched = batch_first(operands, axes)

    def one(needed: Array, *operands: Array) -> Arrays:
        like = operands[count:]
        pairs = zip(_typed(function(list(operands[:count])), like), like, strict=True)
        return [jnp.where(needed, x, y) for x, y in pairs]

    shared = not any(batched[1 + place] for place in manner.matrices)
    alone = functools.partial(
        _deferred_p.bind, function=function, manner=manner, count=count
    )
    together = jax.vmap(one, in_axes(batched))
    batch = Batch(operands, batched, count, shared, alone, together)
    results, common = manner.batch(batch)
    return results, [None if i in common else 0 for i in range(len(results))]


mlir.register_lowering(_deferred_p, _lower)
ad.primitive_jvps[_deferred_p] = _jvp
ad.primitive_transposes[_deferred_p] = _transpose
batching.primitive_batchers[_deferred_p] = _batch
