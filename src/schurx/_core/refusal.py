"""Bad values raise when they are concrete and give NaN when they are traced."""

import functools
import itertools
import math
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from .._numerics.fusion import call_fused_if_small

P = ParamSpec("P")
T = TypeVar("T")

DENSE_LIMIT_BYTES = 8 * 2**30

_UNEXPLAINED = (
    "The result holds NaN. An input holds NaN or infinity, or a covariance is not "
    "symmetric and positive definite."
)
# It is part of JAX's cache key, so ordinary programs never hold the callbacks.
_diagnosing = jax.make_user_context(False)
_positions = itertools.count()
_failures: list[tuple[int, str]] = []
_one_at_a_time = threading.Lock()


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def require(condition: ArrayLike, message: str) -> Float[Array, ""]:
    """1 if the condition holds everywhere. If not, NaN when traced, else an error.

    Multiply the result by it. Unlike a `where`, that spoils the gradient too.
    """
    holds = jnp.all(condition)
    if not is_traced(holds) and not holds:
        raise ValueError(message)
    if _diagnosing.value:
        report = functools.partial(_report, next(_positions), message)
        jax.debug.callback(report, eqxi.unvmap_all(holds))
    return jnp.where(holds, 1.0, math.nan)


def _report(position: int, message: str, holds: Array) -> None:
    if not holds:
        _failures.append((position, message))


def _diagnose(run: Callable[[], Any]) -> str:
    """The message of the first `require` that fails when `run` is called again."""
    with _one_at_a_time, _diagnosing(True):
        _failures.clear()
        jax.block_until_ready(run())
        jax.effects_barrier()
        return min(_failures, default=(0, _UNEXPLAINED))[1]


def require_finite(values: Array, name: str, advice: str = "") -> Float[Array, ""]:
    return require(jnp.isfinite(values), f"`{name}` holds NaN or infinity. {advice}")


def checked(function: Callable[P, T]) -> Callable[P, T]:
    """Compile a function, and turn a concrete NaN in its result into an error.

    Only then is it compiled again with callbacks, so that `require` names the cause.
    """

    def flagged(concrete: bool, *args: Any, **kwargs: Any) -> tuple[T, Any]:
        arrays, static = eqx.partition((args, kwargs), eqx.is_array)

        def on_arrays(arrays: Any) -> Any:
            args, kwargs = eqx.combine(arrays, static)
            found, rest = eqx.partition(function(*args, **kwargs), eqx.is_array)
            return found, eqxi.Static(rest)

        found, rest = call_fused_if_small(on_arrays, arrays)
        result = eqx.combine(found, rest.value)
        leaves = filter(eqx.is_inexact_array, jax.tree.leaves(result))
        flags = [jnp.isnan(leaf).any() for leaf in leaves] if concrete else []
        return result, jnp.any(jnp.stack(flags)) if flags else False

    flagged.__name__ = function.__name__
    compiled = eqx.filter_jit(flagged)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        result, spoiled = compiled(not is_traced((args, kwargs)), *args, **kwargs)
        if not is_traced(spoiled) and spoiled:
            raise ValueError(_diagnose(lambda: compiled(True, *args, **kwargs)))
        return result

    return wrapper


def refuse_large_dense(shape: tuple[int, ...], dtype: DTypeLike, what: str) -> None:
    """Stop a fallback from building a dense array past the limit."""
    size = math.prod(shape) * jnp.dtype(dtype).itemsize
    if size > DENSE_LIMIT_BYTES:
        raise ValueError(
            f"{what} has no structured method here, and its dense form of shape "
            f"{shape} would take {size / 2**30:.0f} GiB, past the limit of 8 GiB. Wrap "
            "it in `Iterative`, choose another structure (see `explain`), or call "
            "`.as_matrix()` if you do want the dense matrix."
        )
