"""Conditionals, marginals and Schur complements, on good input and on bad."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pandas as pd
import pytest
from support import (
    PAIR,
    assert_close,
    assert_eager_and_jit,
    assert_refused,
    dense_observe,
    diagonal,
    largest_array,
    normal,
    rbf,
    spd,
)

import schurx as sx

TWINS = np.array([[1, 1, 0.5], [1, 1, 0.5], [0.5, 0.5, 1]])


def moments(cov, index, values):
    mean, cov = sx.conditional([0] * np.shape(cov)[0], cov, index, values)
    return mean, sx.variance(cov)


def expected(cov, index, values):
    n = len(cov)
    mean, cov, _ = dense_observe(np.zeros(n), cov, np.eye(n)[index], values, 0)
    return np.delete(mean, index), np.delete(np.diag(cov), index)


@pytest.mark.parametrize("index", [[0], [-2], np.array([0], np.uint8), pd.Series([0])])
def test_integers_lists_and_pandas(index):
    answer = [0.45], [1.5]
    assert_close(moments([[2, 1], [1, 2]], index, [0.9]), answer)
    assert_close(moments(pd.DataFrame(PAIR), index, pd.Series([0.9])), answer)


def test_traced_indices_and_masks():
    answer = [0.45], [1.5]
    assert_eager_and_jit(moments, (PAIR.astype(int), np.array([-2]), [0.9]), answer)
    assert_eager_and_jit(
        lambda cov: moments(cov, [True, False], [0.9]), (PAIR,), answer
    )
    with pytest.raises(TypeError, match="impute"):
        jax.jit(moments)(PAIR, np.array([True, False]), [0.9])


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("obs_idx", ([0, 0], PAIR, [0.9], [1])),
        ("obs_idx", ([0, 0], PAIR, 0, [1])),
        ("loc", ([0, 0, 0], PAIR, [0], [1])),
        ("obs_values", ([0, 0], PAIR, [0], [1, 2])),
        ("cov", ([0, 0], np.ones((2, 3)), [0], [1])),
        ("cov", ([0, 0], PAIR + 0j, [0], [1])),
    ],
)
def test_wrong_shapes_and_types_name_the_argument(transform, name, arguments):
    with pytest.raises((TypeError, ValueError), match=f"`{name}`"):
        transform(sx.conditional)(*arguments)


@pytest.mark.parametrize(
    ("cov", "index", "values", "cause"),
    [
        (TWINS, [0, 0], [1, 1], "repeats"),
        (PAIR, [5], [1], "out of range"),
        (PAIR, [0], [np.nan], "NaN"),
        ([[1, 2], [2, 1]], [0], [1], "not positive semidefinite"),
        ([[2, 1], [0, 2]], [0], [1], "not symmetric"),
        ([[2e-16, 1], [0, 2e16]], [0], [1], "not symmetric"),
        (TWINS, [0, 1], [1, 2], "noise"),
    ],
)
def test_bad_values_are_refused(cov, index, values, cause):
    arguments = np.array(cov, float), np.array(index), np.array(values, float)
    assert_refused(lambda *args: moments(*args)[1], *arguments, match=cause)


def test_none_all_and_unsorted_observations():
    cov, values = spd(4), normal(4)
    assert_eager_and_jit(
        lambda K: moments(K, [], []), (cov,), (np.zeros(4), np.diag(cov))
    )
    assert_eager_and_jit(moments, (cov, np.array([2, 0, 3, 1]), values), ([], []))
    arguments = cov, np.array([3, 0]), values[:2]
    assert_eager_and_jit(moments, arguments, expected(*arguments))


def test_asymmetry_from_round_off_is_accepted():
    J = normal(20, 20)
    arguments = J @ spd(20) @ J.T, np.array([3, 1]), normal(2)
    assert not np.array_equal(arguments[0], arguments[0].T)
    assert_eager_and_jit(moments, arguments, expected(*arguments))


@pytest.mark.parametrize("units", [(1, 1, 1), (1e-8, 1e-8, 1e8), (1e-100,) * 3])
def test_a_singular_block_in_any_units(units):
    units = np.array(units, float)
    arguments = TWINS * np.outer(units, units), np.arange(2), units[:2]
    assert_eager_and_jit(moments, arguments, ([0.5 * units[2]], [0.75 * units[2] ** 2]))


@pytest.mark.parametrize("size", [7, 1e30, 1e-30])
def test_float32_variance_is_zero_and_never_negative(size):
    cov = np.full((2, 2), size, np.float32)
    for function in (moments, jax.jit(moments)):
        mean, variance = function(cov, np.array([0]), np.float32([size**0.5]))
        assert mean.dtype == variance.dtype == np.float32
        assert 0 <= variance[0] < 1e-6 * size


def test_a_large_float32_kernel_is_close_to_float64():
    x = np.linspace(0, 10, 2000)
    cov, index = rbf(x) + 1e-2 * np.eye(2000), np.arange(0, 2000, 2)
    single = cov.astype(np.float32), index, np.sin(x[index]).astype(np.float32)
    assert_close(jax.jit(moments)(*single), expected(cov, index, single[2]), 2e-3)
    density = sx.log_prob(np.zeros(2000, np.float32), single[0], np.sin(x, dtype="f"))
    assert_close(
        density, dense_observe(0 * x, cov, np.eye(2000), np.sin(x), 0)[2], 1e-4
    )


def test_large_blocks_get_the_same_checks():
    x, index = np.linspace(0, 5, 600), np.arange(0, 600, 2)
    compiled = jax.jit(moments)
    mean, variance = compiled(rbf(x), index, np.sin(x[index]))
    assert_close(mean, np.sin(x[1::2]), 1e-6)
    assert np.all((variance >= 0) & (variance < 1e-9))
    assert np.isnan(compiled(rbf(x), index, normal(300))[0]).all()
    lopsided = spd(600)
    lopsided[4, 77] += 1e-3
    assert np.isnan(compiled(lopsided, index, normal(300))[0]).all()


def test_thousands_of_variances_and_their_slope():
    x, index = np.linspace(0, 30, 3001), np.arange(0, 3001, 2)
    kernel, values = np.exp(-np.abs(x[:, None] - x)), np.zeros(len(index))

    def variances(scale, kernel):
        return moments(scale * kernel, index, values)[1]

    # This Markov process has a closed form between two readings.
    bridge = np.full(1500, np.tanh(x[1]))
    assert_close(jax.jit(variances)(2.0, kernel), 2 * bridge)
    assert_close(jax.jit(jax.jacfwd(variances))(2.0, kernel), bridge)


@pytest.mark.parametrize("count", [5, 4500])
def test_one_bad_member_leaves_the_rest_of_a_batch_right(count):
    covs = np.stack([spd(3, seed % 7) for seed in range(count)])
    covs[1], covs[2], covs[3, 0, 2] = -covs[1], TWINS, 9
    index, values = np.array([1, 0]), np.ones(2)
    means, variances = jax.jit(jax.vmap(lambda K: moments(K, index, values)))(covs)
    assert np.isnan(means[np.array([1, 3])]).all() and np.isnan(variances[1])
    assert_close((means[2], variances[2]), ([0.5], [0.75]))
    for i in (0, 4, count - 1):
        assert_close((means[i], variances[i]), expected(covs[i], index, values))


@pytest.mark.parametrize("n", [3, 12])
def test_a_batch_of_operators_is_not_mistaken_for_one(n):
    covs = np.stack([spd(n), spd(n, 1)])
    _, batch = jax.vmap(lambda K: sx.conditional(np.zeros(n), K, [0], [1]))(covs)
    blocks = np.linalg.inv(np.linalg.inv(covs)[:, 1:, 1:])
    assert_close(batch.as_matrix(), blocks)
    for read in (jax.vmap(sx.variance), lx.diagonal):
        assert_close(read(batch), np.diagonal(blocks, axis1=1, axis2=2))
    for misuse in (sx.variance, lambda A: A.T, lambda A: A.mv(np.ones(n - 1))):
        with pytest.raises(ValueError, match="vmap"):
            misuse(batch)


def test_gradients_are_symmetric_and_spoiled_by_bad_input():
    gradient = jax.jit(jax.grad(lambda K: moments(K, [0], [0.9])[0][0]))
    assert_close(gradient(PAIR), [[-0.225, 0.225], [0.225, 0]])
    assert np.isnan(gradient(np.array([[2.0, 1], [0, 2]]))).any()


def test_variances_never_form_the_posterior():
    largest = largest_array(lambda K: moments(K, [3, 9], [1, 2]), spd(300))
    assert largest <= 300 * 300
    program = jax.jit(lambda K: moments(K, [3, 9], [1, 2])).lower(spd(300)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8 * 300 * 30


SPRINGS = np.zeros((6, 6))
for i, j in [(0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (1, 4)]:
    SPRINGS[[i, j, i, j], [i, j, j, i]] += [1, 1, -1, -1]


def test_pins_anchor_a_singular_precision():
    answer = np.array([4, 5, 6, 7]) / 11, np.array([7, 13, 13, 7]) / 11
    assert_eager_and_jit(
        lambda Q: moments(sx.inv(Q), [0, 5], [0, 1]), (SPRINGS,), answer
    )
    _, cov = sx.conditional(np.zeros(6), sx.inv(SPRINGS), [0, 5], [0, 1])
    assert_close(sx.inv(cov).as_matrix(), SPRINGS[1:5, 1:5])


def test_a_marginal_precision_is_a_schur_complement():
    def spring(Q):
        return sx.inv(sx.marginal(np.zeros(6), sx.inv(Q), [0, 5])[1]).as_matrix()

    assert_eager_and_jit(spring, (SPRINGS,), 4 / 11 * np.array([[1, -1], [-1, 1]]))


@pytest.mark.parametrize(
    "ask",
    [
        lambda Q: sx.variance(sx.inv(Q)),
        lambda Q: moments(sx.inv(jnp.kron(np.eye(2), Q)), [0], [1])[0],
        lambda Q: sx.variance(sx.marginal(np.zeros(6), sx.inv(Q), [2])[1]),
    ],
)
def test_an_unanchored_field_is_refused(ask):
    assert_refused(ask, 0.3 * SPRINGS, match="not anchored")


@pytest.mark.parametrize("structured", [False, True])
def test_schur_complement(structured):
    cov = spd(12)
    cov[2:, 2:] = np.diag(5 + np.arange(10.0))
    bottom = diagonal(np.diag(cov)[2:]) if structured else cov[2:, 2:]
    result = sx.schur_complement(cov[:2, :2], cov[:2, 2:], bottom)
    answer = np.linalg.inv(np.linalg.inv(cov)[:2, :2])
    assert isinstance(result, sx.LowRankUpdate)
    assert_close(result.as_matrix(), answer)
    assert_close(sx.logdet(result), np.linalg.slogdet(answer)[1])


def test_schur_complement_of_a_singular_block():
    def complement(cross):
        return sx.schur_complement([[1]], cross, TWINS[:2, :2]).as_matrix()

    assert_eager_and_jit(complement, (TWINS[2:, :2],), [[0.75]])
    assert_refused(complement, np.array([[1.0, 2]]), match="range")


def test_conditional_variance():
    cov, S = spd(7), spd(3, 1)
    base, cross = np.diag(cov)[3:], cov[3:, :3]
    A = cross @ np.linalg.inv(cov[:3, :3])
    added, removed = np.diag(A @ S @ A.T), np.diag(A @ cross.T)
    assert_close(sx.conditional_variance(base, A), base)
    assert_close(sx.conditional_variance(base, A, S), base + added)
    assert_close(
        sx.conditional_variance(base, A, S, cross_cov=cross), base + added - removed
    )
    assert_refused(sx.conditional_variance, base, A, -S, match="negative")
    assert_refused(sx.conditional_variance, -base, A, 99 * S, match="negative")


def test_an_infinite_prior_variance_is_refused():
    arguments = np.array([np.inf]), np.ones((1, 1))
    assert_refused(sx.conditional_variance, *arguments, match="`base_diag` holds")


def test_a_block_by_narrow_indices():
    K, index = spd(40), np.int8([39, 5])
    rows = sx.Rows(40, jnp.asarray(index))
    block = sx.add_noise(K, 0.0).block(rows, rows)
    assert_close(block, K[np.ix_(index, index)])
