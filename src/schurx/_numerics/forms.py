"""Derivatives of any order and mode, for loops that JAX can only run forward.

Take a scalar φ(point; w₁, …, wₘ) that is linear in each w, and whose gradients are
written by hand. Its k-th derivative in the point is linear in k directions too, and
symmetric in them. Leaving one of those m + k slots open gives a vector: a forward
derivative of one gradient. To transpose that is to open another slot.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from .arguments import batch_first
from .batching import in_turn
from .deferred import lower_plainly
from .promotion import usual_promotion


@dataclasses.dataclass(frozen=True)
class Form:
    """The gradients of φ. Each w is a matrix of one shape, and φ sums over columns."""

    by_point: Callable[..., Array]
    """Takes the constants, the point and every w."""
    by_vector: tuple[Callable[..., Array], ...] = ()
    """For each w, of none or several. Takes the same, less that w."""

    def __call__(self, constants: Any, point: Array, *slots: Array | None) -> Array:
        """The gradient in the slot that is None. Those after the w's are directions."""
        leaves, structure = jax.tree.flatten(constants)
        given = [x for x in slots if x is not None]
        opened = [x is None for x in slots].index(True)
        return _form_p.bind(
            *leaves, point, *given, form=self, structure=structure, opened=opened
        )


def _parts(operands: Sequence, structure: Any, opened: int) -> tuple[Any, Any, list]:
    count = structure.num_leaves
    point, *slots = operands[count:]
    slots.insert(opened, None)
    return jax.tree.unflatten(structure, operands[:count]), point, slots


@usual_promotion()
def _compute(*operands: Array, form: Form, structure: Any, opened: int) -> Array:
    constants, point, slots = _parts(operands, structure, opened)
    m = len(form.by_vector)
    vectors, directions = (
        [x for x in xs if x is not None] for xs in (slots[:m], slots[m:])
    )
    gradient = form.by_vector[opened] if opened < m else form.by_point

    def along(directions: list[Array], point: Array) -> Array:
        if not directions:
            return gradient(constants, point, *vectors)
        inner = functools.partial(along, directions[1:])
        return jax.jvp(inner, (point,), (directions[0],))[1]

    return along(directions, point)


def _type(*types: Any, form: Form, structure: Any, opened: int) -> Any:
    return types[structure.num_leaves + (opened < len(form.by_vector))]


def _jvp(primals: Sequence, tangents: Sequence, **options: Any) -> tuple[Array, Any]:
    result, first = _form_p.bind(*primals, **options), options["structure"].num_leaves
    terms = []
    for i, tangent in enumerate(tangents):
        if i >= first and not isinstance(tangent, ad.Zero):
            moved = [*primals[:i], tangent, *primals[i + 1 :]]
            terms.append(
                _form_p.bind(*(moved if i > first else [*primals, tangent]), **options)
            )
    return result, functools.reduce(operator.add, terms or [jnp.zeros_like(result)])


def _transpose(
    cotangent: Any, *operands: Any, form: Form, structure: Any, opened: int
) -> list[Array | None]:
    constants, point, slots = _parts(operands, structure, opened)
    slots = [None if ad.is_undefined_primal(x) else x for x in slots]
    slots[opened] = ad.instantiate_zeros(cotangent)
    result = form(constants, point, *slots)
    return [result if ad.is_undefined_primal(x) else None for x in operands]


def _batch(operands: Sequence[Array], axes: Sequence, **options: Any) -> tuple:
    bind = functools.partial(_form_p.bind, **options)
    stacks, batched = batch_first(operands, axes)
    *shared, last = operands
    if (
        not any(batched[:-1])
        and len(shared) == options["structure"].num_leaves + 1
        and options["opened"] < len(options["form"].by_vector)
    ):
        stack = jnp.moveaxis(last, axes[-1], 1)
        return bind(*shared, lax.collapse(stack, 1)).reshape(stack.shape), 1
    return in_turn(bind, batched, *stacks), 0


def _evaluate(*operands: Array, **options: Any) -> Array:
    with jax.disable_jit(False):
        return _compute(*operands, **options)


def _lower(context: Any, *operands: Any, **options: Any) -> Any:
    return lower_plainly(lambda *xs: [_compute(*xs, **options)], context, operands)


_form_p = Primitive("schurx_form")
_form_p.def_abstract_eval(_type)
_form_p.def_impl(_evaluate)
mlir.register_lowering(_form_p, _lower)
ad.primitive_jvps[_form_p] = _jvp
ad.primitive_transposes[_form_p] = _transpose
batching.primitive_batchers[_form_p] = _batch
