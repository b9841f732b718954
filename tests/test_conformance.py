"""Every structure against the dense oracle, and the oracle against faults."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from structures import STRUCTURES
from support import spd
from tiers import sampled

import schurx as sx
from schurx import testing
from schurx._numerics import effort, fallback
from schurx.testing import OPERATIONS, TRANSFORMATIONS, check_operator

pytestmark = pytest.mark.usefixtures("sparse_solver")

# How many operations in every ten each way of running takes: the dearer, the fewer.
SHARES = {
    "jit": 2,
    "float32": 2,
    "careful": 1,
    "grad": 1,
    "vmap": 1,
    "jvp": 1,
    "eager": 1,
    "hessian": 1,
}


def deal():
    """Each structure meets each operation once, in a way that turns with the table.

    A hand holds up to three operations, which compile as one program.
    """
    ways = [way for way, share in SHARES.items() for _ in range(share)]
    hands = {}
    for row, (name, structure) in enumerate(STRUCTURES.items()):
        for column, operation in enumerate(structure.operations):
            way = ways[(row + 3 * column) % len(ways)]
            hands.setdefault((name, way), []).append(operation)
    return {
        (*key, first // 3): hand[first : first + 3]
        for key, hand in hands.items()
        for first in range(0, len(hand), 3)
    }


HANDS = deal()


def without_the_fallback(manner, needed, compute, arrays, like):
    return [jnp.where(needed, jnp.nan, x).astype(x.dtype) for x in like]


def is_quick(*key):
    dear = "tall", "in_turn"
    return not any(word in operation for operation in HANDS[key] for word in dear)


@pytest.mark.parametrize(("name", "way", "hand"), sampled(list(HANDS), 6, is_quick))
def test_conforms(name, way, hand, monkeypatch):
    build, matrix, _ = STRUCTURES[name]

    def check():
        transformation = {"float32": "jit", "careful": "grad"}.get(way, way)
        check_operator(
            build,
            matrix,
            operations=HANDS[name, way, hand],
            transformations=[transformation],
            dtypes=[np.float32 if way == "float32" else np.float64],
        )

    if way == "careful":  # The methods that follow a doubt, here on easy problems.
        with effort.attempting(effort.Attempt(effort.Effort.CAREFUL)):
            return check()
    # Compiling the careful attempts takes most of the time, so they are left out unless
    # a problem turns out to need them.
    try:
        with monkeypatch.context() as patch:
            if way != "eager":
                patch.setattr(fallback.InFloat64, "run", without_the_fallback)
            check()
    except (AssertionError, RuntimeError):  # lineax raises on NaN.
        check()


def test_every_structure_and_every_operation_meets_every_transformation():
    assert {*TRANSFORMATIONS} <= {*SHARES}
    assert {key[:2] for key in HANDS} == {*itertools.product(STRUCTURES, SHARES)}
    met = {
        (operation, way) for (_, way, _), hand in HANDS.items() for operation in hand
    }
    assert met == {(operation, way) for operation in OPERATIONS for way in SHARES}


def test_the_oracle_catches_wrong_values_and_derivatives():
    with pytest.raises(AssertionError, match="logdet under jit"):
        check_operator(np.eye(2), 1.001 * np.eye(2), operations=["logdet"])
    with pytest.raises(AssertionError, match="logdet under grad"):
        check_operator(
            lambda t: jax.lax.stop_gradient(t) * jnp.eye(2),
            operations=["logdet"],
            transformations=["grad"],
        )


@pytest.mark.parametrize(
    "position",
    sampled([(0,), (2,), (3,), (4,)], 1),
    ids=["loc", "H", "y", "noise"],
)
def test_the_oracle_catches_a_lost_derivative_in_any_argument(position, monkeypatch):
    def forgetful(*args, mask):
        args = list(args)
        args[position] = jax.lax.stop_gradient(args[position])
        return sx.log_evidence(*args, mask=mask)

    monkeypatch.setattr(testing.problem, "log_evidence", forgetful)
    with pytest.raises(AssertionError, match="log_evidence_matrix under jvp"):
        check_operator(
            spd(3), operations=["log_evidence_matrix"], transformations=["jvp"]
        )


@pytest.mark.parametrize("fault", ["all", "one variance", "one correlation"])
def test_the_oracle_catches_draws_that_are_three_percent_off(fault):
    cov = spd(6)
    scale, error = np.sqrt(np.diag(cov)), np.zeros((6, 6))
    if fault == "all":
        error = cov / np.outer(scale, scale)
    elif fault == "one variance":
        error[2, 2] = -1
    else:
        error[1, 4] = error[4, 1] = 1
    claimed = cov + 0.03 * error * np.outer(scale, scale)
    with pytest.raises(AssertionError, match="wrong covariance"):
        check_operator(cov, claimed, operations=["sample"])
