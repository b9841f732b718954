"""Split a parametrisation between the default run and `make exhaustive`."""

import numpy as np
import pytest


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)


def sampled(cases, count, eligible=lambda *case: True):
    """All cases, of which a seeded `count` of the eligible ones run by default."""
    pool = [i for i, case in enumerate(cases) if eligible(*case)]
    chosen = np.random.default_rng(0).permutation(pool)[:count]
    return [
        (pytest.param if i in chosen else slow)(*case) for i, case in enumerate(cases)
    ]
