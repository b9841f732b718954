"""A lazy covariance as arrays, fit to be passed on without what it was made from."""

import jax.numpy as jnp
from jax import lax

from .._core.dense import Dense
from .._core.factor import Need
from .._core.general import densified, verified
from .._core.operator import Operator
from .._core.products import Congruence
from .._core.refusal import NOT_SEMIDEFINITE, about, require, unless_doubtful
from .._numerics import cholesky, dense, effort, lapack, roundoff, square_root
from .._numerics.effort import Effort


def written_out(cov: Operator) -> Congruence:
    """`B core Bᵀ`, where B is the identity unless the entries would lose digits.

    They do if the covariance is far narrower in some direction than its variances are.
    Then B is nearly its root, which rounding hardly changes in any direction.
    """
    n, size = cov.shape[0], lax.stop_gradient(cov.magnitude())
    if not effort.reached(Effort.CAREFUL):
        matrix, level = densified(cov), roundoff.clearance(cov.dtype, n)
        clear = cholesky.is_above(matrix, jnp.where(size > 0, -level * size, 1))
        core = unless_doubtful(clear) * matrix
        return Congruence(Dense(jnp.eye(n, dtype=cov.dtype)), Dense(core, True))
    unit = jnp.sqrt(roundoff.positive_or_one(size))[:, None]
    values, vectors = lapack.eigh(densified(cov) / unit / unit.T)
    with about("covariance"):
        valid = verified(cov, Need.SYMMETRIC)
        least = -roundoff.leeway(cov.dtype)
        valid *= require(~(values < least), NOT_SEMIDEFINITE)
    floor = 8 * roundoff.epsilon(cov.dtype) * jnp.max(values, initial=1)
    lengths = jnp.sqrt(jnp.abs(values) + floor)
    whitener = vectors / lengths / unit
    core = valid * square_root.gram(whitener.T, cov.matmul(whitener))
    # What was negative round-off is now as large as the rest.
    spectrum, axes = lapack.eigh(core)
    core += dense.symmetrize(dense.matmul(axes * jnp.maximum(-spectrum, 0), axes.T))
    root = jnp.sqrt(size)[:, None] * vectors * lengths
    return Congruence(Dense(root), Dense(core, True))
