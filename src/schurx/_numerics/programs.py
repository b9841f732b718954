"""Traced programs whose constants have become arguments."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Jaxpr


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
