"""The base of every pytree here."""

import equinox as eqx


class Module(eqx.Module):
    """Equinox builds a pytree for each method that is looked up, which takes 20 µs.

    That was most of the time of a small eager call, so these methods are plain.
    """

    __getattribute__ = object.__getattribute__
