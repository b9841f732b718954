"""Only the calls that the manual marks as dense build an n × n array."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.sparse
from support import largest_array

import schurx as sx

# Programs are only traced, so n can be far past every shortcut for small matrices.
SIDE = 128
N = SIDE**2
ZERO, SEEN = np.zeros(N), np.arange(N) >= 10
PATH = scipy.sparse.diags_array([-1.0, 3, -1], offsets=[-1, 0, 1], shape=(N, N))

STRUCTURES = {
    "Array": lambda ones: ones(N, N),
    "Diagonal": lambda ones: lx.DiagonalLinearOperator(ones(N)),
    "`LowRankUpdate`": lambda ones: sx.LowRankUpdate(
        lx.DiagonalLinearOperator(ones(N)), ones(N, 2)
    ),
    "`BlockDiag`": lambda ones: sx.BlockDiag(ones(N // 16, 16, 16)),
    "`BlockTriDiag`": lambda ones: sx.BlockTriDiag(
        ones(N // 16, 16, 16), ones(N // 16 - 1, 16, 16)
    ),
    "`StateSpace`": lambda ones: sx.StateSpace(*[ones(16, 16)] * 3, steps=N // 16),
    "`Toeplitz`": lambda ones: sx.Toeplitz(ones(N)),
    "`Kronecker`": lambda ones: sx.Kronecker(ones(SIDE, SIDE), ones(SIDE, SIDE)),
    "`Kronecker` + noise": lambda ones: sx.add_noise(
        STRUCTURES["`Kronecker`"](ones), 1
    ),
    "`KroneckerSum`": lambda ones: sx.KroneckerSum(ones(SIDE, SIDE), ones(SIDE, SIDE)),
    "`Sparse`": lambda ones: sx.Sparse(PATH),
}


def fill(cov):
    mean, cov = sx.observe(ZERO, cov, None, ZERO, 0.5, mask=SEEN)
    return mean, sx.variance(cov)


OPERATIONS = {
    "Product": lambda A: A @ ZERO if hasattr(A, "shape") else A.mv(ZERO),
    "`solve`, `logdet`": lambda A: (sx.solve(A, ZERO), sx.logdet(A)),
    "`sample`": lambda A: sx.sample(jax.random.key(0), ZERO, A),
    "`variance` of `inv`": lambda A: sx.variance(sx.inv(A)),
    "Fill, as covariance": fill,
    "Fill, as precision": lambda A: fill(sx.inv(A)),
    "KL": lambda A: sx.dist_kl_divergence(ZERO, A, ZERO, A),
}


def read_table():
    page = (Path(__file__).parent.parent / "docs/structures.md").read_text("utf-8")
    lines = re.findall(r"^\| (.*) \|$", page.split("## Costs")[1].split("##")[0], re.M)
    (_, *operations), *rows = (line.split(" | ") for line in lines)
    return {name: dict(zip(operations, costs, strict=True)) for name, *costs in rows}


TABLE = read_table()


@pytest.mark.parametrize("name", sorted({*TABLE, *STRUCTURES}))
def test_only_the_cells_marked_dense_build_a_square_array(name):
    matrix = jax.eval_shape(lambda: STRUCTURES[name](lambda *shape: jnp.ones(shape)))
    measured = {
        title: largest_array(operation, matrix) > N * N // 2
        for title, operation in OPERATIONS.items()
    }
    assert measured == {title: "dense" in cost for title, cost in TABLE[name].items()}
