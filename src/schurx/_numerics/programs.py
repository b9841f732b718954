"""Traced programs of a user's function, to be run again inside a call."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.sharding import use_abstract_mesh

from .arguments import Arrays, at, floating, jvp_at
from .promotion import custom_jvp

# These only change how a type says that an array lies on a mesh.
_CASTS = frozenset({"pvary", "reshard"})
# The endings of operations whose types are fixed outside the program.
_TYPED = "call", "callback", "bitcast_convert_type"
_F32, _F64 = np.dtype(np.float32), np.dtype(np.float64)


def opened(traced: Any) -> Jaxpr:
    """What `make_jaxpr` gave, taking its constants first and holding none of them."""
    return program_of(
        traced, [*traced.constvars, *traced.invars], traced.eqns, traced.outvars
    )


def program_of(
    origin: Any, inputs: Sequence, equations: Sequence, outputs: Sequence
) -> Jaxpr:
    names = origin.debug_info.with_unknown_names()
    return Jaxpr([], inputs, outputs, equations, origin.effects, names)


def bind(origin: Any, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    """One equation, with no regard for the mesh on which it was traced."""
    primitive, options = equation.primitive, equation.params
    if primitive.name.startswith("custom_"):  # Its rules are bound in its own way.
        alone, arguments = _alone(origin, equation, operands)
        meshes = [x.sharding.mesh for x in _types(alone)]
        typed = any(mesh.manual_axes or mesh.explicit_axes for mesh in meshes)
        if typed and primitive.name == "custom_jvp_call":
            return _with_its_own_rule(alone, arguments, bind)
        return jax.core.eval_jaxpr(alone, [], *arguments)
    anywhere = dict.fromkeys(options.keys() & {"sharding", "out_sharding"})
    results = primitive.bind(*operands, **(options | anywhere))
    return results if primitive.multiple_results else [results]


def bind_in_float64(origin: Any, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    """The same with float64 for float32, except in loops, branches and callbacks."""
    name, options = equation.primitive.name, equation.params

    def cast(values: list[Any], variables: Sequence, dtype: np.dtype) -> list[Any]:
        pairs = zip(values, variables, strict=True)
        return [jnp.asarray(x, dtype) if v.aval.dtype == _F32 else x for x, v in pairs]

    wide = cast(operands, equation.invars, _F64)
    if name == "custom_jvp_call":
        return _with_its_own_rule(*_alone(origin, equation, wide), bind_in_float64)
    if name.startswith(("checkpoint", "remat")):
        return evaluate(options["jaxpr"], wide, bind_in_float64)
    if name.endswith(_TYPED) or any(jaxprs_in_params(options)):
        results = bind(origin, equation, cast(operands, equation.invars, _F32))
        return cast(results, equation.outvars, _F64)
    types = {key: _F64 for key, x in options.items() if x is _F32}
    return bind(origin, equation.replace(params=options | types), wide)


def _alone(origin: Any, equation: JaxprEqn, operands: list[Any]) -> tuple[Jaxpr, list]:
    """A program of one equation, and its arguments."""
    pairs = zip(equation.invars, operands, strict=True)
    inputs = {x: value for x, value in pairs if not isinstance(x, Literal)}
    alone = program_of(origin, list(inputs), [equation], equation.outvars)
    return alone, [*inputs.values()]


def _types(program: Jaxpr) -> list[Any]:
    return [variable.aval for variable in program.invars]


def _with_its_own_rule(alone: Jaxpr, arguments: list, apply: Callable) -> list[Any]:
    """A `custom_jvp`, whose rule must be traced in the types that it was made with."""
    (equation,), types = alone.eqns, _types(alone)
    body, floats = equation.params["call_jaxpr"], floating(types)

    def both(values: list[Any], steps: list[Any]) -> tuple:
        def run(arrays: Arrays) -> Arrays:
            return jax.core.eval_jaxpr(alone, [], *arrays)

        return jvp_at(run, values, floats, steps)

    @custom_jvp
    def function(*values: Any) -> list[Any]:
        given = dict(zip(alone.invars, values, strict=True))
        operands = [
            x.val if isinstance(x, Literal) else given[x] for x in equation.invars
        ]
        return evaluate(body, [*body.consts, *operands], apply)

    @function.defjvp
    def _(values: tuple, steps: tuple) -> tuple:
        mesh = max((x.sharding.mesh for x in types), key=lambda mesh: mesh.size)
        with use_abstract_mesh(mesh):
            traced = jax.make_jaxpr(both)(types, at(types, floats))
        given = [*traced.consts, *values, *at(steps, floats)]
        found = evaluate(traced, given, apply)
        return found[: len(alone.outvars)], found[len(alone.outvars) :]

    return function(*arguments)


def evaluate(
    program: Any, arguments: Sequence[Any], apply: Callable = bind
) -> list[Any]:
    """Run it with each `jit` inlined. `apply` takes the arguments of `bind`."""
    values = dict(zip([*program.constvars, *program.invars], arguments, strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, Literal) else values[variable]

    for equation in program.eqns:
        name, operands = equation.primitive.name, list(map(read, equation.invars))
        if name == "jit":
            inner = equation.params["jaxpr"]
            results = evaluate(inner, [*inner.consts, *operands], apply)
        else:
            results = operands if name in _CASTS else apply(program, equation, operands)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, program.outvars))
