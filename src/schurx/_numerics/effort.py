"""How hard the call that is being traced is trying.

A call first makes a quick attempt, in which a doubtful number becomes NaN. Code that
knows a better method asks for a further attempt, which runs only after such a NaN.
"""

import contextlib
import contextvars
import enum
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.typing import DTypeLike

T = TypeVar("T")


class Effort(enum.IntEnum):
    QUICK = 0
    CAREFUL = 1
    """Works in float64, and in square-root form where that keeps more digits."""
    DENSE = 2
    """Also gives up a structure whose method covers less than the dense one does."""


class Attempt(NamedTuple):
    effort: Effort
    widened: bool = False
    """Whether float32 input has been cast to float64."""
    final: bool = False
    """Whether nothing can follow it, so that it must not doubt."""


# It is part of JAX's cache key, since it changes what a function traces to.
_attempt = jax.make_user_context(None)
_requests: contextvars.ContextVar[set[Effort]] = contextvars.ContextVar("requests")
_memory: contextvars.ContextVar[tuple[object, dict]] = contextvars.ContextVar("memory")


def current() -> Attempt | None:
    return _attempt.value


@contextlib.contextmanager
def attempting(attempt: Attempt) -> Iterator[set[Effort]]:
    """Trace an attempt, and collect the efforts that its code asks for."""
    requests, memory = _requests.set(set()), _memory.set((get_opaque_trace_state(), {}))
    try:
        with _attempt(attempt):
            yield _requests.get()
    finally:
        _requests.reset(requests)
        _memory.reset(memory)


def once(subjects: tuple, compute: Callable[[], T]) -> T:
    """`compute()`, or what it gave for these very objects earlier in this attempt."""
    trace, memory = _memory.get((None, {}))
    key = tuple(map(id, subjects))
    if key in memory:
        return memory[key][1]
    result = compute()
    if (
        trace == get_opaque_trace_state()
    ):  # What a loop or a branch traces ends with it.
        memory[key] = subjects, result
    return result


def without_doubts() -> contextlib.AbstractContextManager:
    """For a yes-or-no question, which needs a verdict and no digits."""
    return attempting((current() or Attempt(Effort.QUICK))._replace(final=True))


def requested() -> frozenset[Effort]:
    return frozenset(_requests.get(()))


def reached(effort: Effort) -> bool:
    """Whether this attempt makes that effort. If not, it asks for one that does."""
    attempt = current()
    if attempt is not None and attempt.effort >= effort:
        return True
    _requests.get(set()).add(effort)
    return False


def is_careful() -> bool:
    attempt = current()
    return attempt is not None and attempt.effort > Effort.QUICK


def is_provisional(dtype: DTypeLike, refinable: bool = False) -> bool:
    """Whether a careful attempt follows a NaN, and would keep more digits."""
    attempt = current()
    if attempt is None or attempt.final or not (refinable or dtype == np.float32):
        return False
    return not reached(Effort.CAREFUL)


def input_dtype(dtype: DTypeLike) -> np.dtype:
    """The type in which the caller gave the numbers that now have `dtype`."""
    attempt = current()
    return np.dtype(np.float32 if attempt and attempt.widened else dtype)
