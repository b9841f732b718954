"""The base of every pytree here."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax

F = TypeVar("F", bound=Callable)


class Module(eqx.Module):
    """Equinox builds a pytree for each method that is looked up, which takes 20 µs.

    That was most of the time of a small eager call, so these methods are plain.
    """

    __getattribute__ = object.__getattribute__


class _AsPytree:
    def __init__(self, method: Callable):
        self.method = method

    def __get__(self, instance: Any, owner: type) -> Callable:
        if instance is None:
            return self.method
        return jax.tree_util.Partial(self.method, instance)


def pytree_method(method: F) -> F:
    """For a method that is passed around, and differentiated, as a function."""
    return _AsPytree(method)  # type: ignore[return-value]
