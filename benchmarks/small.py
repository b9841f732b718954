"""Many tiny problems. The batch shares its indices, and each member has its own mean,
covariance and data. Every filter returns the filtered means and covariances of all
steps; statsmodels runs with its steady-state shortcut on, as it does by default.
Compile times are medians of runs with JAX's caches cleared.
"""

import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

import schurx as sx

from .dense import with_plain_jax, with_schurx
from .harness import Row, compiled, race, versus

SEEN, FREE = np.array([0, 2, 5]), np.array([1, 3, 4])


def problems(count):
    rng = np.random.default_rng(0)
    roots = rng.normal(size=(count, 6, 6))
    covs = roots @ roots.swapaxes(1, 2) + np.eye(6)
    arrays = rng.normal(size=(count, 6)), covs, rng.normal(size=(count, 3))
    return tuple(map(jnp.asarray, arrays))


def conditionals():
    return {
        name: lambda loc, cov, values, f=f: f(loc, cov, SEEN, FREE, values)
        for name, f in {"schurx": with_schurx, "plain JAX": with_plain_jax}.items()
    }


def batch(count):
    programs = {name: jax.vmap(f) for name, f in conditionals().items()}
    work = f"`vmap` of {count:,} conditionals, 6 variables"
    yield from versus(work, programs, problems(count), 5)


def compilation(repeats=9):
    args = [array[0] for array in problems(1)]
    seconds = {name: [] for name in conditionals()}
    for _ in range(repeats):
        for name, function in conditionals().items():
            jax.clear_caches()
            seconds[name].append(compiled(function, *args)[1])
    ours, plain = map(statistics.median, seconds.values())
    work = "Tracing and compiling a small `conditional`"
    yield Row(work, ours, "plain JAX", plain, "within", 3)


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


def filtering(steps):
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
        target = 5 if peer == "plain JAX" else 1
        yield Row(work, ours, peer, theirs, "faster", target, "s", built["schurx"][1])


def run(count=100_000):
    yield from batch(count)
    yield from filtering(count)
    yield from compilation()
