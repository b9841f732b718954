"""A function of two points, traced into a fixed program and its parameters."""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn
from jaxtyping import Array, Float

from ..._core.refusal import is_traced
from ..._numerics.programs import bind, evaluate, opened

# Past this many coordinates a reduction is as fast as its unrolled sum.
_MAX_UNROLLED = 16
_ELEMENTWISE = frozenset(
    {"abs", "add", "cos", "div", "exp", "integer_pow", "log", "log1p", "max", "min"}
    | {"mul", "neg", "pow", "sin", "sqrt", "square", "sub", "tanh"}
)
_REDUCTIONS = {"reduce_sum": operator.add, "reduce_prod": operator.mul}


class KernelProgram:
    """`program(parameters, x, z)`, hashable so that `jit` can reuse its work."""

    def __init__(self, jaxpr: Jaxpr, source: Any, types: tuple):
        self._jaxpr, self._types = jaxpr, types
        # The text tells apart two traces of one function whose globals have changed.
        self._identity = (str(jaxpr), source)

    def __deepcopy__(self, memo: dict) -> "KernelProgram":
        return self

    def __reduce__(self) -> tuple:
        """A trace cannot be pickled, so the kernel is, and is traced again."""
        return _traced_again, (self._identity[1], self._types, self._inputs())

    def _inputs(self) -> list[str]:
        return [variable.aval.str_short() for variable in self._jaxpr.invars]

    def __hash__(self) -> int:
        return hash(self._identity[0])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, KernelProgram):
            return False
        return bool(eqx.tree_equal(self._identity, other._identity))

    def __call__(
        self, parameters: Sequence[Array], x: Array, z: Array
    ) -> Float[Array, ""]:
        (value,) = evaluate(self._jaxpr, [*parameters, x, z], _apply)
        return jnp.reshape(_pack(value), ())


def trace_kernel(
    kernel: Callable[[Array, Array], Any],
    x: jax.ShapeDtypeStruct,
    z: jax.ShapeDtypeStruct,
) -> tuple[KernelProgram, tuple[Array, ...], jax.ShapeDtypeStruct]:
    """The kernel's program, its parameters and the type of its value.

    The parameters are the arrays that the kernel holds or closes over. Custom
    derivative rules only see arguments, so none may stay hidden in a closure.
    """
    arrays, rest = eqx.partition(kernel, eqx.is_array)
    program, constants, value = _traced(
        rest, jax.eval_shape(lambda: (arrays,)) + (x, z)
    )
    parameters = (*constants, *jax.tree.leaves(arrays))
    return program, tuple(map(jnp.asarray, parameters)), value


def _traced(source: Any, types: tuple) -> tuple[KernelProgram, Sequence, Any]:
    def apply(arrays: Any, x: Array, z: Array) -> Array:
        return jnp.asarray(eqx.combine(arrays, source)(x, z))

    traced, value = jax.make_jaxpr(apply, return_shape=True)(*types)
    # Caches keep a program, and must not keep the tracers that its source closes over.
    kept = jax.tree.map(_weakly, source) if is_traced(traced.consts) else source
    return KernelProgram(opened(traced), kept, types), traced.consts, value


def _weakly(leaf: Any) -> Any:
    return weakref.ref(leaf) if type(leaf).__weakrefoffset__ else leaf


def _traced_again(source: Any, types: tuple, inputs: list[str]) -> KernelProgram:
    program = _traced(source, types)[0]
    if program._inputs() != inputs:
        raise ValueError(
            f"The kernel was pickled with arrays of {inputs}, but now it reads "
            f"{program._inputs()}. Its code or `jax_enable_x64` has changed."
        )
    return program


def _apply(jaxpr: Jaxpr, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    """Run an equation, holding each short vector as a list of its entries.

    Mapped over pairs of points, `sum((x - z) ** 2)` would store an array of rows by
    columns by coordinates. Written out entry by entry, XLA fuses the whole kernel
    into one vectorised loop, which is several times faster on a CPU.
    """
    name, options = equation.primitive.name, equation.params
    shapes = [variable.aval.shape for variable in equation.invars]  # type: ignore[attr-defined]
    longest: tuple[int, ...] = max([(), *shapes])
    if max(map(len, shapes), default=0) == 1 and 0 < longest[0] <= _MAX_UNROLLED:
        entries = zip(*(_unpack(v, longest[0]) for v in operands), strict=True)
        if name in _ELEMENTWISE:
            return [[bind(jaxpr, equation, list(each))[0] for each in entries]]
        if name in _REDUCTIONS and options["axes"] == (0,):
            return [functools.reduce(_REDUCTIONS[name], (v for (v,) in entries))]
        if name == "dot_general" and options["dimension_numbers"][0] == ((0,), (0,)):
            total = functools.reduce(operator.add, (a * b for a, b in entries))
            return [total.astype(equation.outvars[0].aval.dtype)]  # type: ignore[attr-defined]

    return bind(jaxpr, equation, list(map(_pack, operands)))


def _pack(value: Any) -> Array:
    return jnp.stack(value) if isinstance(value, list) else value


def _unpack(value: Any, length: int) -> Any:
    """Yield `length` entries, repeating a scalar."""
    for i in range(length):
        if isinstance(value, list):
            yield value[i % len(value)]
        else:
            yield value[i % len(value)] if jnp.ndim(value) else value
