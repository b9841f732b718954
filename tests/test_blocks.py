"""Block-diagonal and block-tridiagonal matrices."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother
from support import (
    assert_close,
    dense_chain,
    dense_observe,
    equations_of,
    normal,
    spd,
)

import schurx as sx
from schurx.testing import check_operator

BLOCKS = np.stack([spd(2, seed) + np.eye(2) for seed in range(10)])
BELOW = 0.2 * normal(9, 2, 2)


def test_mixed_blocks_conform():
    def blocks(t):
        return t * BLOCKS[0], np.array([[2.0]]), BLOCKS[1], np.array([[1.0]]) * t**2

    check_operator(
        lambda t: sx.BlockDiag(*blocks(t)),
        lambda t: scipy.linalg.block_diag(*blocks(t)),
        operations=["matrix", "masked_log_prob", "impute", "kl", "sample"],
        transformations=["jit"],
        dtypes=[np.float64],
    )


def test_the_program_does_not_grow_with_the_number_of_blocks():
    def length(pairs):
        cov, x = sx.BlockDiag(*[BLOCKS[0], [[1.0]]] * pairs), np.zeros(3 * pairs)
        return len(equations_of(lambda cov: sx.log_prob(x, cov, x), cov))

    assert length(300) == length(3)


def test_blocks_through_blocks_stay_blocks():
    J, y = normal(10, 1, 2), normal(10)
    design, prior = sx.BlockDiag(J), sx.BlockDiag(BLOCKS)

    @jax.jit
    def results(prior):
        image = sx.cov_transform(design, prior)
        mean, cov = sx.observe(np.zeros(20), prior, design, y, 0.5)
        assert isinstance(image, sx.BlockDiag) and isinstance(cov, sx.BlockDiag)
        return image.as_matrix(), mean, cov.as_matrix()

    H, K = scipy.linalg.block_diag(*J), scipy.linalg.block_diag(*BLOCKS)
    mean, cov, _ = dense_observe(np.zeros(20), K, H, y, 0.5 * np.eye(10))
    assert_close(results(prior), (H @ K @ H.T, mean, cov))


def test_a_marginal_of_many_flat_blocks_has_a_density():
    """Each pair has a flat mean, and the first keeps only one of its two entries."""
    y = normal(300, 2)
    cov = sx.BlockDiag(*[np.eye(2) + sx.flat([1, 1])] * 300)
    gaps = scipy.stats.norm(0, 2**0.5).logpdf(np.diff(y[1:]))
    found = sx.log_prob(*sx.marginal(0, cov, slice(1, None)), y.ravel()[1:])
    assert_close(found, gaps.sum())


def test_one_bad_block_is_refused():
    with pytest.raises(ValueError, match="indefinite"):
        sx.entropy(sx.BlockDiag([[1]], [[-1]]))


def test_a_chain_conforms_as_a_covariance():
    check_operator(
        lambda t: sx.BlockTriDiag(BLOCKS.astype(t.dtype), t * BELOW.astype(t.dtype)),
        lambda t: dense_chain(BLOCKS, t * BELOW),
        operations=["matrix", "marginal", "observe", "sample"],
        transformations=["jit"],
        dtypes=[np.float32],
    )


def test_a_chain_conforms_as_a_precision_to_second_order():
    check_operator(
        lambda t: sx.inv(sx.BlockTriDiag(BLOCKS, t * BELOW)),
        lambda t: np.linalg.inv(dense_chain(BLOCKS, t * BELOW)),
        operations=["log_prob", "conditional"],
        transformations=["hessian"],
        dtypes=[np.float64],
    )


def test_smoothing_matches_statsmodels():
    steps, F, Q, H = 200, np.array([[1, 0.1], [0, 0.9]]), spd(2), normal(2, 2)
    y = normal(steps, 2, seed=1)
    y[50:70], y[100, 0] = np.nan, np.nan
    model = KalmanSmoother(2, 2, design=H, obs_cov=0.3 * np.eye(2), transition=F)
    model["selection"], model["state_cov"] = np.eye(2), Q
    model.bind(y.copy())
    model.initialize_known(np.zeros(2), Q)
    theirs = model.smooth()

    W = np.linalg.inv(Q)
    diagonal = np.stack([W + F.T @ W @ F] * (steps - 1) + [W])
    prior = sx.inv(sx.BlockTriDiag(diagonal, np.stack([-W @ F] * (steps - 1))))
    every_step = lx.IdentityLinearOperator(jax.ShapeDtypeStruct((steps,), float))

    @jax.jit
    def smooth(y):
        data = np.zeros(2 * steps), prior, sx.Kronecker(every_step, H), y, 0.3
        mean, cov = sx.observe(*data, mask=~jnp.isnan(y))
        assert isinstance(cov.precision, sx.BlockTriDiag)
        return mean, sx.variance(cov), sx.log_evidence(*data, mask=~jnp.isnan(y))

    variances = np.diagonal(theirs.smoothed_state_cov).ravel()
    assert_close(
        smooth(y.ravel()),
        (theirs.smoothed_state.T.ravel(), variances, theirs.llf),
        1e-7,
    )


def test_a_chain_with_no_anchor_is_refused():
    springs = np.random.default_rng(0).uniform(0.5, 2, 999)
    diagonal = np.r_[springs, 0] + np.r_[0, springs]

    @jax.jit
    def variances(ground):
        blocks = jnp.asarray(diagonal).at[0].add(ground)[:, None, None]
        return sx.variance(sx.inv(sx.BlockTriDiag(blocks, -springs[:, None, None])))

    assert np.isnan(variances(0.0)).all()
    assert_close(variances(1.0), np.cumsum(np.r_[1, 1 / springs]))
    with pytest.raises(ValueError, match="`sub_diagonal` has shape"):
        sx.BlockTriDiag(BLOCKS, BLOCKS)
