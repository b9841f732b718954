"""The life of a public call: a quick attempt, more careful ones if it fails, an error.

An attempt fails if its result holds NaN. With concrete input, each further attempt is
compiled only once it is needed. With traced input they are branches of the program.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jaxtyping import Array, Bool

from .._numerics import effort, sizes
from .._numerics.arguments import Arrays
from .._numerics.batching import all_hold
from .._numerics.effort import Attempt, Effort
from .._numerics.fallback import InFloat64, or_else
from .._numerics.meshes import on_any_mesh
from .._numerics.one_kernel import as_one_kernel
from .._numerics.promotion import usual_promotion
from . import provenance
from .layout import Layout
from .refusal import diagnose, is_diagnosing, is_traced

P = ParamSpec("P")
T = TypeVar("T")


class _Call(NamedTuple):
    """A function and all of its arguments but the arrays, which are None here."""

    function: Callable
    structure: Any
    leaves: tuple[Hashable, ...]
    untouched: tuple[int, ...]
    """The arrays that are checksums of factors known to be current."""
    shortcuts: bool

    def arguments(self, arrays: Arrays) -> tuple[tuple, dict]:
        rest = iter(arrays)
        leaves = [next(rest) if leaf is None else leaf for leaf in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Plan:
    """An attempt that is still to be made."""

    call: _Call
    effort: Effort | None
    layout: Layout | None = None
    hasty: bool = False
    wanted: bool = True
    """False if only the haste of the attempt before it calls for it."""
    skipped: bool = False
    """Whether it only gives the types of the results, for a wider attempt to fill."""

    def __call__(self, arrays: Arrays) -> Arrays:
        return _all_attempts(self, list(arrays))[0]


def _is_operator(node: Any) -> bool:
    return isinstance(node, lx.AbstractLinearOperator)


def _is_float(node: Any) -> bool:
    return _is_operator(node) or eqx.is_inexact_array(node)


def is_plain(arguments: Any) -> bool:
    """Whether there are operators among them, and all are dense arrays throughout."""
    operators = list(filter(_is_operator, jax.tree.leaves(arguments, _is_operator)))
    return bool(operators) and all(operator._is_plain() for operator in operators)


def _first_attempt(call: _Call, arguments: Any, traced: bool) -> _Plan:
    """A program goes without a quick attempt that would only add to its compilation."""
    plan = _Plan(call, Effort.QUICK, hasty=call.shortcuts)
    if not traced:
        return plan
    floats = list(filter(_is_float, jax.tree.leaves(arguments, _is_operator)))
    if not any(x._needs_care(call.shortcuts) for x in filter(_is_operator, floats)):
        return plan
    if all(x.dtype == np.float64 for x in floats):
        return _Plan(call, Effort.CAREFUL)
    return dataclasses.replace(plan, skipped=True)


def _matrices(arguments: Any, arrays: Arrays) -> tuple[int, ...]:
    """The places of the arrays that a factorisation depends on."""
    parts = jax.tree.leaves(arguments, lambda node: isinstance(node, eqx.Module))
    held = jax.tree.leaves([part for part in parts if isinstance(part, eqx.Module)])
    return tuple(i for i, x in enumerate(arrays) if any(x is each for each in held))


def _side(plan: _Plan, arrays: Arrays) -> float:
    """The longest side of a plain call on a CPU. Other calls count as infinite."""
    read = [x for i, x in enumerate(arrays) if i not in plan.call.untouched]
    return (
        sizes.longest_side(read) if is_plain(plan.call.arguments(arrays)) else math.inf
    )


def _unfolded(array: Array) -> Array:
    """XLA would take seconds to count a large constant mask while it compiles."""
    slow = array.dtype == bool and not sizes.is_small_grid(array.size)
    return jax.lax.optimization_barrier(array) if slow else array


def _has_failed(result: Any, computed: Arrays, assumptions: list) -> Bool[Array, ""]:
    """Plain arrays carry a result's guard, so a lazy part beside them is not read."""
    parts = result if isinstance(result, tuple) else (result,)
    arrays = [part for part in parts if eqx.is_array(part) and part.size] or computed
    sound = [~jnp.isnan(x) for x in arrays if eqx.is_inexact_array(x)]
    return ~all_hold([*assumptions, *sound])


@usual_promotion()
def _attempt(plan: _Plan, arrays: Arrays) -> tuple[Arrays, Array, _Plan]:
    """What it computes, whether it failed, and the attempt that would follow."""
    assert plan.effort is not None
    arrays = list(map(_unfolded, arrays))
    args, kwargs = given = plan.call.arguments(arrays)
    floats = list(filter(_is_float, jax.tree.leaves(given, _is_operator)))
    careful = plan.effort > Effort.QUICK
    widened = careful and any(node.dtype == np.float32 for node in floats)
    plain = is_plain(given)
    hasty = plan.hasty and plain and not is_diagnosing()
    with effort.attempting(Attempt(plan.effort, widened, plain), hasty) as record:
        effort.trust(*(arrays[i] for i in plan.call.untouched))
        if careful:
            args, kwargs = jax.tree.map(
                lambda node: node.astype(np.float64) if _is_float(node) else node,
                given,
                is_leaf=_is_operator,
            )
        result = plan.call.function(*args, **kwargs)
        layout = plan.layout or Layout.of(result, arrays)
    computed = layout.computed(result)
    then = min(record.efforts(), default=None)
    following = _Plan(plan.call, then, layout, wanted=bool(record.requests))
    return computed, _has_failed(result, computed, record.assumptions or []), following


_one_attempt = jax.jit(_attempt, static_argnums=0)


@functools.lru_cache(maxsize=128)
def _program(plan: _Plan, shapes: tuple) -> Callable:
    """JAX keeps thousands of programs, and a process runs out of memory maps first."""
    return jax.jit(functools.partial(_attempt, plan))


@functools.partial(jax.jit, static_argnums=0)
@usual_promotion()
def _all_attempts(plan: _Plan, arrays: Arrays) -> tuple[Arrays, _Plan]:
    traced = _one_attempt.trace(plan, arrays)
    following = traced.out_info[2]
    if following.effort is not None and not following.wanted:
        # Haste is not worth a second copy of the program.
        return _all_attempts(dataclasses.replace(plan, hasty=False), arrays)
    side = _side(plan, arrays)
    matrices = _matrices(plan.call.arguments(arrays), arrays)

    def plainly(arrays: Arrays) -> Arrays:
        return jax.tree.leaves(_one_attempt(plan, list(arrays)))

    def attempt(arrays: Arrays) -> tuple[Arrays, Array]:
        if plan.skipped and following.effort is not None:
            return [jnp.zeros_like(x) for x in traced.out_info[0]], jnp.array(True)
        if plan.call.shortcuts and sizes.is_tiny(side) and plan.effort is Effort.QUICK:
            types = traced.jaxpr.out_avals
            *computed, failed = as_one_kernel(plainly, arrays, types, matrices, side)
        else:
            *computed, failed = plainly(arrays)
        return computed, failed

    if following.effort is None:
        return attempt(arrays)[0], following
    assert following.layout is not None
    factors = tuple(itertools.chain(*following.layout.stored()))
    manner = InFloat64(matrices, factors, one_by_one=side < math.inf)
    return or_else(attempt, following, manner, arrays), following


def _attempts_in_turn(plan: _Plan, arrays: Arrays) -> tuple[Arrays, _Plan]:
    program = _program(plan, tuple(array.shape for array in arrays))
    with jax.debug_nans(False):  # Here a NaN is a message, and never a result.
        computed, failed, following = program(arrays)
    if is_traced(failed):  # The arguments are constants of a program being traced.
        return _all_attempts(plan, arrays)
    if not failed:
        return computed, following
    if following.effort is None:
        raise ValueError(diagnose(lambda: program(arrays)))
    arrays = jax.device_put(arrays)
    with jax.enable_x64(True):
        return _attempts_in_turn(following, arrays)


def checked(function: Callable[P, T], *, shortcuts: bool = True) -> Callable[P, T]:
    """Compile a function, retry it with more care after a NaN, and explain a refusal.

    Without `shortcuts`, its quick attempt is never hasty and never one kernel.
    A call from within another is a plain part of that one's attempt.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if effort.current() is not None:
            return function(*args, **kwargs)
        leaves, structure = jax.tree.flatten((args, kwargs))
        flags = list(map(eqx.is_array, leaves))
        arrays = list(itertools.compress(leaves, flags))
        rest = tuple(None if flag else x for x, flag in zip(leaves, flags, strict=True))
        traced = is_traced(arrays)
        run = _all_attempts if traced else _attempts_in_turn
        call = _Call(function, structure, rest, provenance.untouched(arrays), shortcuts)
        plan = _first_attempt(call, (args, kwargs), traced)
        computed, following = on_any_mesh(functools.partial(run, plan), arrays, traced)
        assert following.layout is not None
        return following.layout.result(computed, arrays)

    return wrapper
