"""Run one call eagerly and under `jit`, and judge either outcome."""

import equinox as eqx
import jax
import numpy as np
import pytest

WAYS = {"eager": lambda function: function, "jit": eqx.filter_jit}
both_ways = pytest.mark.parametrize("way", WAYS)


def answer_or_none(way, function, *args, match=""):
    """The result, or None if it is refused: an error when eager, all NaN when traced.

    With `match`, an error may also come while tracing, and must hold one of its words.
    """
    try:
        result = WAYS[way](function)(*args)
    except ValueError as error:
        if way == "jit" and not match:
            raise
        assert any(word in str(error) for word in match.split("|")), error
        return None
    if way == "jit" and all(np.isnan(x).all() for x in jax.tree.leaves(result)):
        return None
    return result
