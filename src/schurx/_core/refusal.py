"""Bad values raise when they are concrete and give NaN when they are traced."""

import contextlib
import contextvars
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float

from .._numerics import effort, roundoff, sizes

Guard = Float[Array, ""] | float
"""1, or NaN after a refusal. Multiplying by it spoils a result and its gradient."""

PRECISION = "precision"

HAS_GAPS = "`{}` holds NaN or infinity. {}"
NOT_FINITE = "The {subject} holds NaN or infinity."
NOT_SYMMETRIC = "The {subject} is not symmetric."
NOT_SEMIDEFINITE = "The {subject} is indefinite, so it is not positive semidefinite."
NEGATIVE_VARIANCE = (
    "A variance is negative beyond round-off, so the {subject} is not positive "
    "semidefinite."
)
SINGULAR = "The {subject} is singular, to within the rounding of its entries."
_ADVICE = {
    (SINGULAR, PRECISION): (
        " The field is not anchored: pin or observe a node in each connected "
        "component, give it a `ground`, or use `intrinsic` with the whole of its null "
        "space."
    ),
    (SINGULAR, "covariance"): " It has no density and no inverse: use `add_noise`.",
}
_UNEXPLAINED = "The result holds NaN, from NaN in an input or from an overflow."

# It is part of JAX's cache key, so ordinary programs never hold the callbacks.
_diagnosing = jax.make_user_context(False)
_subject = contextvars.ContextVar("subject", default="matrix")
_positions = itertools.count()
_failures: list[tuple[int, str]] = []
_one_at_a_time = threading.Lock()


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def require(condition: ArrayLike, message: str) -> Float[Array, ""]:
    """1 if the condition holds everywhere. If not, NaN when traced, else an error.

    Multiply the result by it. Unlike a `where`, that spoils the gradient too.
    """
    if effort.assumes(condition):
        return jnp.asarray(1.0)
    holds, subject = jnp.all(condition), _subject.get()
    advice = _ADVICE.get((message, subject), "")
    message = message.replace("{subject}", subject) + advice
    if effort.current() is None and not is_traced(holds) and not holds:
        raise ValueError(message)
    if _diagnosing.value:
        report = functools.partial(_report, next(_positions), message)
        jax.debug.callback(report, eqxi.unvmap_all(holds))
    return jnp.where(holds, 1.0, math.nan)


def require_finite(values: Array, name: str, advice: str = "") -> Float[Array, ""]:
    return require(jnp.isfinite(values), HAS_GAPS.format(name, advice).strip())


def guard_of(values: Array, axis: int | None = None) -> Array:
    """NaN if any value is, and otherwise 1."""
    if axis is None and effort.assumes(~jnp.isnan(values)):
        return jnp.asarray(1.0)
    return jnp.where(jnp.any(jnp.isnan(values), axis), math.nan, 1.0)


def as_guard(held: Array) -> Array:
    """1 or NaN from a guard that an operator holds, and an optimiser may have moved."""
    return 0 * lax.stop_gradient(held) + 1


def unless_cancelled(
    values: Array, terms: Array | float, count: int = 1, refinable: bool = False
) -> Guard:
    """Send a call on to its careful attempt if these sums lost half their digits."""
    if not effort.is_provisional(values.dtype, refinable):
        return 1.0
    return unless_doubtful(values >= roundoff.margin(values.dtype, count) * terms)


def unless_doubtful(clear: Array) -> Guard:
    """A guard that is no refusal, for an attempt that another follows."""
    return 1.0 if effort.assumes(clear) else jnp.where(jnp.all(clear), 1.0, math.nan)


def passes(check: Callable[[], Guard]) -> Bool[Array, ""]:
    """Whether a check succeeds, when its failure would not yet be a refusal."""
    with effort.without_doubts(), _diagnosing(False):
        return ~jnp.isnan(check())


@contextlib.contextmanager
def about(subject: str) -> Iterator[None]:
    """Say what the matrix is that the refusals in this block speak of."""
    token = _subject.set(subject)
    try:
        yield
    finally:
        _subject.reset(token)


def is_diagnosing() -> bool:
    """Whether a refusal is being explained, which may take checks of its own."""
    return _diagnosing.value


def _report(position: int, message: str, holds: Array) -> None:
    if not holds:
        _failures.append((position, message))


def diagnose(run: Callable[[], Any]) -> str:
    """The message of the first `require` that fails when `run` is called again."""
    with _one_at_a_time, _diagnosing(True), jax.debug_nans(False):
        _failures.clear()
        jax.block_until_ready(run())
        jax.effects_barrier()
        return min(_failures, default=(0, _UNEXPLAINED))[1]


def is_within_limit(shape: tuple[int, ...], dtype: DTypeLike) -> bool:
    size = math.prod(shape) * effort.input_dtype(dtype).itemsize
    return size <= sizes.DENSE_LIMIT_BYTES


def refuse_large_dense(shape: tuple[int, ...], dtype: DTypeLike, what: str) -> None:
    """Stop a fallback from building a dense array past the limit."""
    if not is_within_limit(shape, dtype):
        size = math.prod(shape) * jnp.dtype(dtype).itemsize
        raise ValueError(
            f"{what} has no structured method here, and its dense form of shape "
            f"{shape} would take {size / 2**30:.0f} GiB, past the limit of 8 GiB. Wrap "
            "it in `Iterative`, choose another structure (see `explain`), or call "
            "`.as_matrix()` if you do want the dense matrix."
        )
