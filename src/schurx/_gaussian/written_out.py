"""A lazy covariance as arrays, fit to be passed on without what it was made from."""

import jax.numpy as jnp
from jax import lax

from .._core.algebra import Congruence
from .._core.dense import Dense
from .._core.general import dense_root, densified
from .._core.operator import Operator
from .._core.refusal import about, unless_doubtful
from .._numerics import cholesky, dense, effort, lapack, roundoff, square_root
from .._numerics.effort import Effort


def written_out(cov: Operator) -> Congruence:
    """`B core Bᵀ`, where B is the identity unless the entries would lose digits.

    They do if the covariance is far narrower in some direction than its variances are.
    Then B is nearly its root, which rounding hardly changes in any direction.
    """
    n, size = cov.shape[0], lax.stop_gradient(cov.magnitude())
    identity = jnp.eye(n, dtype=cov.dtype)
    if not effort.reached(Effort.CAREFUL):
        matrix, level = densified(cov), roundoff.clearance(cov.dtype, n)
        clear = cholesky.is_above(matrix, jnp.where(size > 0, -level * size, 1))
        core = unless_doubtful(clear) * matrix
        return Congruence(Dense(identity), Dense(core, True))
    with about("covariance"):
        root = dense_root(cov)
    whitener = dense.solve_lower(root.frozen, identity)
    core = root.valid * square_root.gram(whitener, cov.matmul(whitener.T))
    # What was negative round-off is now as large as the rest.
    values, vectors = lapack.eigh(core)
    core += dense.symmetrize(dense.matmul(vectors * jnp.maximum(-values, 0), vectors.T))
    core -= lax.stop_gradient(jnp.where((size[:, None] > 0) & (size > 0), 0, core))
    return Congruence(Dense(root.frozen), Dense(core, True))
