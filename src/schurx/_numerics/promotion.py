"""The code here broadcasts and promotes as NumPy does, whatever its caller has chosen.

Derivative and batching rules are traced after a call has returned, so they say so too.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
from jax import custom_batching

T = TypeVar("T")


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


class custom_jvp(jax.custom_jvp[T]):  # noqa: TID251
    def defjvp(self, jvp: Callable, symbolic_zeros: bool = False) -> Any:
        return super().defjvp(usual_promotion()(jvp), symbolic_zeros)


class custom_vmap(custom_batching.custom_vmap):  # noqa: TID251
    def def_vmap(self, vmap_rule: Callable) -> Any:
        return super().def_vmap(usual_promotion()(vmap_rule))
