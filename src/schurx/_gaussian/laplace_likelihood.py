"""A log-likelihood, traced into a fixed program and its parameters."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxprs_in_params
from jaxtyping import Array, Bool

from .._core.factor import Scalar
from .._core.module import Module
from .._core.refusal import Guard, require, unless_cancelled
from .._numerics import roundoff
from .._numerics.arguments import Arrays
from .._numerics.deferred import deferred
from .._numerics.fallback import InFloat64
from .._numerics.programs import bind, bind_in_float64, evaluate, program_of
from .evidence import Readings

COUPLED = (
    "`log_likelihood` couples entries: its i-th result may depend only on the i-th "
    "entry of `H x`. Put sums and differences of variables in `H`."
)


class Expansion(NamedTuple):
    """Each log-likelihood to second order, around a value of `H x`."""

    at: Readings
    value: Readings
    slope: Readings
    weight: Readings
    """Minus the second derivative."""

    def is_finite(self) -> Bool[Array, ""]:
        return jnp.all(jnp.isfinite(jnp.stack(self)))

    def floor(self) -> Readings:
        """The least weight whose reading `at + slope / weight` stays near enough."""
        reach = roundoff.epsilon(self.at.dtype) ** (-1 / 3) * (1 + self.size())
        return jnp.abs(self.slope) / reach

    def negligible(self) -> Scalar:
        """A weight so small that a row which has no more is left out."""
        largest = jnp.max(jnp.abs(self.weight), initial=0)
        unit = jnp.minimum(largest, 1 / (1 + self.size()) ** 2)
        least = jnp.finfo(self.at.dtype).tiny ** 0.75
        return roundoff.epsilon(self.at.dtype) ** 2 * unit + least

    def size(self) -> Scalar:
        return jnp.max(jnp.abs(self.at), initial=0)

    def verify_resolved(self) -> Guard:
        """Doubt a point that is rounded by much of the likelihood's own width."""
        widths = lax.stop_gradient(jnp.abs(self.at) * jnp.sqrt(jnp.abs(self.weight)))
        return unless_cancelled(jnp.ones_like(widths), widths)

    def is_near(self, other: "Expansion") -> Bool[Array, " m"]:
        """Whether they differ by round-off, or too little for the likelihood to tell.

        Sharing half their digits is not enough, since an offset lends digits.
        """
        eps, gap = roundoff.epsilon(self.at.dtype), jnp.abs(other.at - self.at)
        weight = jnp.maximum(jnp.abs(self.weight), jnp.abs(other.weight))
        steepness = jnp.sqrt(weight) + jnp.abs(self.slope) + jnp.abs(other.slope)
        slight = (gap <= eps**0.5 * self.size()) & (gap * steepness <= 0.02)
        spacing = roundoff.arithmetic_epsilon(gap.dtype) * jnp.abs(self.at)
        return slight | (gap <= 2 * spacing)

    def predicts(self, other: "Expansion", share: float) -> Bool[Array, ""]:
        """Whether this quadratic still holds there. On the way to infinity it fails."""
        size = jnp.abs(self.weight)
        miss = other.slope - self.slope + self.weight * (other.at - self.at)
        holds = jnp.abs(miss) <= share * (jnp.abs(self.slope) + jnp.sqrt(size))
        holds &= jnp.abs(other.weight - self.weight) <= share * size
        return jnp.all(holds | self.is_near(other))


@dataclasses.dataclass(frozen=True)
class _Program:
    """Equal for functions that compute alike, so a fresh lambda compiles nothing."""

    jaxpr: Jaxpr = dataclasses.field(compare=False)
    text: str = dataclasses.field(repr=False)
    constants: tuple[bytes, ...] = dataclasses.field(repr=False)

    def __call__(self, arrays: Arrays) -> list[Readings]:
        """In float64. The last two arrays are a point and a step."""
        types = [x.aval.dtype for x in self.jaxpr.invars]  # type: ignore[attr-defined]
        own = [
            x.astype(dtype) if eqx.is_inexact_array(x) else x
            for x, dtype in zip(arrays[:-2], types, strict=False)
        ]
        apply = bind if types[-1] == np.float64 else bind_in_float64
        found = evaluate(self.jaxpr, [*own, *arrays[-2:]], apply)
        return [x.astype(arrays[-1].dtype) for x in found]


class Likelihood(Module):
    """Derivative rules see only arguments, so no parameter may stay in a closure."""

    parameters: tuple[Array, ...]
    program: _Program = eqx.field(static=True)

    @classmethod
    def of(
        cls, function: Callable[[Readings], Readings], m: int, dtype: np.dtype
    ) -> "Likelihood":
        if not callable(function):
            raise TypeError(
                f"`log_likelihood` is a {type(function).__name__}, but it needs to be "
                "a function of `H x`."
            )

        def terms(at: Readings) -> Readings:
            values = jnp.asarray(function(at))
            if values.shape != (m,) or jnp.iscomplexobj(values):
                raise ValueError(
                    f"`log_likelihood` gave {values.dtype} of shape {values.shape}, "
                    f"but it needs ({m},): one real number for each entry of `H x`, "
                    "with no sum over them."
                )
            return values.astype(dtype)

        def along(at: Readings, step: Readings) -> tuple[Readings, ...]:
            def first(at: Readings) -> tuple[Readings, Readings]:
                return jax.jvp(terms, (at,), (step,))

            (value, slope), (_, bend) = jax.jvp(first, (at,), (step,))
            return value, slope, -bend

        vector = jax.ShapeDtypeStruct((m,), dtype)
        jaxpr, given = _without_numbers(jax.make_jaxpr(along)(vector, vector))
        program = _Program(jaxpr, str(jaxpr), tuple(_constants(jaxpr)))
        # A float32 parameter must not make a float64 call pass for one in float32.
        narrow = (
            eqx.is_inexact_array(x) and x.itemsize < dtype.itemsize for x in given
        )
        pairs = zip(given, narrow, strict=True)
        return cls(tuple(x.astype(dtype) if cast else x for x, cast in pairs), program)

    def _along(self, at: Readings, step: Readings) -> list[Readings]:
        """Always in float64, since the terms of a log-likelihood cancel."""
        arrays = [*self.parameters, at, step]
        if at.dtype == np.float64:
            return self.program(arrays)
        always, like = jnp.array(True), [jnp.zeros_like(at)] * 3
        return list(deferred(self.program, InFloat64(()), always, arrays, like))

    def __call__(self, at: Readings) -> Expansion:
        return Expansion(at, *self._along(at, jnp.ones_like(at)))

    def verify_separate(self, at: Readings) -> Guard:
        """Scaling each entry's step by a power of two must scale its own results alone.

        Any two entries differ in some hexadecimal digit, which gives them their powers.
        """
        shifts = 4 * jnp.arange(-(-len(at).bit_length() // 4) + 1)[:, None]
        digits = (jnp.arange(len(at)) >> shifts) & 15  # The last row is all zeros.
        steps = 1 / (1 << digits).astype(at.dtype)
        _, slopes, weights = jax.vmap(self._along, (None, 0))(at, steps)
        found = jnp.stack([slopes / steps, weights / steps**2])
        size, eps = jnp.abs(found[:, -1:]), roundoff.epsilon(at.dtype)
        bound = 64 * eps * jnp.max(size, 2, keepdims=True, initial=eps)
        return require(~(jnp.abs(found - found[:, -1:]) > bound), COUPLED)

    def rates(self, at: Readings) -> Expansion:
        """How it changes in some direction of the arrays being differentiated."""
        arrays, rest = eqx.partition((self, at), eqx.is_inexact_array)
        leaves, structure = jax.tree.flatten(arrays)
        steps = [
            roundoff.is_differentiated(x)
            * (2 + roundoff.probe(x.size + i, x.dtype)[i:]).reshape(x.shape)
            for i, x in enumerate(leaves)
        ]

        def expand(*leaves: Array) -> Expansion:
            likelihood, at = eqx.combine(jax.tree.unflatten(structure, leaves), rest)
            return likelihood(at)

        return jax.jvp(expand, lax.stop_gradient(leaves), steps)[1]


def _without_numbers(traced: ClosedJaxpr) -> tuple[Jaxpr, list[Any]]:
    """The program, with the arrays and floats in its closure as first arguments."""
    variables, values = list(traced.constvars), list(traced.consts)

    def lifted(atom: Any) -> Any:
        if not isinstance(atom, Literal) or atom.aval.dtype.kind != "f":  # type: ignore[attr-defined]
            return atom
        variables.append(Var(atom.aval))
        values.append(np.asarray(atom.val, atom.aval.dtype))  # type: ignore[attr-defined]
        return variables[-1]

    equations = [x.replace(invars=list(map(lifted, x.invars))) for x in traced.eqns]
    program = program_of(
        traced, [*variables, *traced.invars], equations, traced.outvars
    )
    return program, [x if isinstance(x, jax.Array) else np.array(x) for x in values]


def _constants(jaxpr: Jaxpr) -> Iterator[bytes]:
    """What the programs within it hold, which its text leaves out."""
    for equation in jaxpr.eqns:
        held = [x.val for x in equation.invars if isinstance(x, Literal)]
        for option in jax.tree.leaves(equation.params):
            held += option.consts if isinstance(option, ClosedJaxpr) else []
        yield from (np.asarray(x).tobytes() for x in held)
        for inner in jaxprs_in_params(equation.params):
            yield from _constants(inner)
