"""How hard the call that is being traced is trying.

A call first makes a quick attempt, in which a doubtful number becomes NaN. Code that
knows a better method asks for a further attempt, which runs only after such a NaN.

On dense arrays, a quick attempt that another follows is also hasty: it assumes that all
is well, and tests its assumptions together at the end.
"""

import contextlib
import contextvars
import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike, DTypeLike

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
    plain: bool = False
    """Whether its operators are dense arrays throughout."""
    final: bool = False
    """Whether nothing can follow it, so that it must not doubt."""


@dataclasses.dataclass
class Record:
    """What tracing an attempt leaves behind."""

    trace: object = None
    requests: set[Effort] = dataclasses.field(default_factory=set)
    assumptions: list[ArrayLike] | None = None
    """None unless it is hasty."""
    trusted: list[jax.Array] = dataclasses.field(default_factory=list)
    memory: dict = dataclasses.field(default_factory=dict)

    def efforts(self) -> set[Effort]:
        """The attempts that must follow."""
        return self.requests | ({Effort.CAREFUL} if self.assumptions else set())

    def is_open(self) -> bool:
        """What a loop or a branch traces ends with it, and cannot be recorded."""
        return self.trace == get_opaque_trace_state()


# It is part of JAX's cache key, since it changes what a function traces to.
_attempt = jax.make_user_context(None)
_current_record: contextvars.ContextVar[Record] = contextvars.ContextVar("record")


def current() -> Attempt | None:
    return _attempt.value


def _record() -> Record:
    return _current_record.get(Record())


@contextlib.contextmanager
def attempting(attempt: Attempt, hasty: bool = False) -> Iterator[Record]:
    """Trace an attempt, and collect what its code asks for and assumes."""
    record = Record(get_opaque_trace_state(), assumptions=[] if hasty else None)
    record.trusted += _record().trusted
    token = _current_record.set(record)
    try:
        with _attempt(attempt):
            yield record
    finally:
        _current_record.reset(token)


def once(subjects: tuple, compute: Callable[[], T]) -> T:
    """`compute()`, or what it gave for these very objects earlier in this attempt."""
    record, key = _record(), tuple(map(id, subjects))
    if key in record.memory:
        return record.memory[key][1]
    result = compute()
    if record.is_open():
        record.memory[key] = subjects, result
    return result


def assumes(condition: ArrayLike = True) -> bool:
    """Whether to go on as if the condition held. If it fails, so does the attempt.

    With no condition: whether a check may be stricter than the rules are.
    """
    record = _record()
    if record.assumptions is None or not record.is_open():
        return False
    record.assumptions.append(condition)
    return True


def hurries() -> bool:
    """`assumes()`, where haste gains enough to pay for a second program."""
    return assumes() and not reached(Effort.CAREFUL)


def trust(*checksums: jax.Array) -> None:
    """Note that the factors with these checksums are current, and need no test."""
    _record().trusted.extend(checksums)


def is_trusted(checksums: object) -> bool:
    return any(checksums is each for each in _record().trusted)


def without_doubts() -> contextlib.AbstractContextManager:
    """For a yes-or-no question, which needs a verdict and no digits."""
    return attempting((current() or Attempt(Effort.QUICK))._replace(final=True))


def in_own_digits() -> contextlib.AbstractContextManager:
    """For a matrix that this attempt has summed, and that no input type has rounded."""
    return _attempt((current() or Attempt(Effort.QUICK))._replace(widened=False))


def requested() -> frozenset[Effort]:
    return frozenset(_record().efforts())


def reached(effort: Effort) -> bool:
    """Whether this attempt makes that effort. If not, it asks for one that does."""
    attempt = current()
    if attempt is not None and attempt.effort >= effort:
        return True
    _record().requests.add(effort)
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
