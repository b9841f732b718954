"""Four states and two correlated readings, with `observe` in a `scan`. Every filter
returns the filtered means and covariances of all steps; statsmodels runs with its
steady-state shortcut on, as it does by default.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

import schurx as sx

from .harness import Row, compiled, race


def schurx_filter(F, Q, H, R, ys):
    def step(state, y):
        mean, cov = sx.observe(*state, H, y, R)
        ahead = sx.add_noise(sx.cov_transform(F, cov), Q)
        return (F @ mean, ahead.as_matrix()), (mean, cov.as_matrix())

    return jax.lax.scan(step, (jnp.zeros(4), jnp.eye(4)), ys)[1]


def plain_filter(F, Q, H, R, ys):
    def step(state, y):
        mean, cov = state
        lower = jnp.linalg.cholesky(H @ cov @ H.T + R)
        gain = solve_triangular(lower, H @ cov, lower=True).T
        mean += gain @ solve_triangular(lower, y - H @ mean, lower=True)
        cov -= gain @ gain.T
        return (F @ mean, F @ cov @ F.T + Q), (mean, cov)

    return jax.lax.scan(step, (jnp.zeros(4), jnp.eye(4)), ys)[1]


def dynamax_filter(F, Q, H, R, ys):
    from dynamax.linear_gaussian_ssm import inference

    params = inference.make_lgssm_params(jnp.zeros(4), jnp.eye(4), F, Q, H, R)
    posterior = inference.lgssm_filter(params, ys)
    return posterior.filtered_means, posterior.filtered_covariances


def statsmodels_filter(F, Q, H, R, ys):
    from statsmodels.tsa.statespace import kalman_filter as kf

    model = kf.KalmanFilter(
        2, 4, design=H, obs_cov=R, transition=F, selection=np.eye(4), state_cov=Q
    )
    model.bind(ys)
    model.initialize_known(np.zeros(4), np.eye(4))
    unused = kf.MEMORY_NO_FORECAST | kf.MEMORY_NO_PREDICTED | kf.MEMORY_NO_GAIN
    model.set_conserve_memory(
        unused | kf.MEMORY_NO_SMOOTHING | kf.MEMORY_NO_STD_FORECAST
    )

    def call():
        result = model.filter()
        return result.filtered_state.T, np.moveaxis(result.filtered_state_cov, 2, 0)

    return call


def run(steps=100_000):
    rng = np.random.default_rng(1)
    F = 0.95 * np.linalg.qr(rng.normal(size=(4, 4)))[0]
    R = np.array([[0.5, 0.1], [0.1, 0.4]])
    host = F, 0.1 * np.eye(4), rng.normal(size=(2, 4)), R, rng.normal(size=(steps, 2))
    device = tuple(map(jnp.asarray, host))
    filters = {
        "schurx": schurx_filter,
        "plain JAX": plain_filter,
        "dynamax": dynamax_filter,
    }
    built = {name: compiled(function, *device) for name, function in filters.items()}
    calls = {name: functools.partial(built[name][0], *device) for name in built}
    # dynamax adds 1e-9 to each innovation covariance.
    times = race(calls | {"statsmodels": statsmodels_filter(*host)}, rtol=1e-7)
    ours, work = times.pop("schurx"), f"Kalman filter, {steps:,} steps"
    for peer, theirs in times.items():
        target = 2 if peer == "plain JAX" else 1
        yield Row(work, ours, peer, theirs, "faster", target, "s", built["schurx"][1])
