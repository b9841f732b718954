"""Every time runs from the parameters to the result, so it includes building `F` and
`Q`. The likelihoods are of a Matérn 3/2 kernel, or a sum of three, at irregular times.
celerite2's gradient of the sum overflows, so there it is timed but not checked.
The smoothers are of a trend and a season, read once a step with a tenth of the readings
missing; dynamax takes no gaps, so it is given a huge noise there.
"""

import functools

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np

import schurx as sx

from .harness import Row, compiled, race


def at_each_step(H, steps):
    identity = lx.IdentityLinearOperator(jax.ShapeDtypeStruct((steps,), H.dtype))
    return sx.Kronecker(identity, H)


def matern(t, height, length):
    dt = 3**0.5 / length * jnp.diff(t)
    a, b, c = (jnp.exp(-dt) * x for x in (1 + dt, dt, 1 - dt))
    lost = 1 - a * a - b * b, b * (a - c), b * (a - c), 1 - b * b - c * c
    F = jnp.stack([a, b, -b, c], axis=1).reshape(-1, 2, 2)
    Q = jnp.stack([height**2 * x for x in lost], axis=1).reshape(-1, 2, 2)
    chain = sx.StateSpace(F, Q, height**2 * jnp.eye(2))
    return sx.cov_transform(at_each_step(np.eye(1, 2), len(t)), chain)


def likelihood(n, terms, targets):
    import celerite2
    import celerite2.jax
    import tinygp

    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(0, n / 10, n))
    y = np.sin(t) + 0.3 * rng.normal(size=n)
    p = np.array([[1.0, 2.0 * 3**i] for i in range(terms)])

    def total(term, p):
        return functools.reduce(lambda a, b: a + b, (term(*row) for row in p))

    def with_schurx(p, t, y):
        return sx.log_evidence(0, total(functools.partial(matern, t), p), None, y, 0.1)

    def with_tinygp(p, t, y):
        kernel = total(lambda a, b: tinygp.kernels.quasisep.Matern32(b, a), p)
        process = tinygp.GaussianProcess(kernel, t, diag=0.1, assume_sorted=True)
        return process.log_probability(y)

    def with_celerite(module, p, t, y):
        kernel = total(lambda a, b: module.terms.Matern32Term(sigma=a, rho=b), p)
        process = module.GaussianProcess(kernel)
        process.compute(t, diag=0.1 + 0 * t, check_sorted=False)
        return process.log_likelihood(y)

    programs = {
        "schurx": with_schurx,
        "tinygp": with_tinygp,
        "celerite2": functools.partial(with_celerite, celerite2.jax),
    }
    args = tuple(map(jnp.asarray, (p, t, y)))
    for suffix, way in (("", lambda f: f), (" and gradient", jax.value_and_grad)):
        built = {name: compiled(way(f), *args) for name, f in programs.items()}
        calls = {name: functools.partial(built[name][0], *args) for name in built}
        if not suffix:
            calls["C++"] = functools.partial(with_celerite, celerite2, p, t, y)
        # celerite2's Matérn kernel is an approximation.
        unstable = ["celerite2"] if suffix and terms > 1 else []
        times = race(calls, repeats=5, rtol=1e-3, partial=unstable)
        times["celerite2"] = min(times["celerite2"], times.get("C++", np.inf))
        work = f"Likelihood{suffix}, {n:,} times, {2 * terms} states"
        for peer, target in targets.items():
            seconds = built["schurx"][1]
            yield Row(
                work, times["schurx"], peer, times[peer], "faster", target, "s", seconds
            )


def structural(period, steps=10_000):
    import statsmodels.api as sm
    from dynamax.linear_gaussian_ssm import inference
    from statsmodels.tsa.statespace import kalman_smoother

    rng = np.random.default_rng(1)
    y = np.cumsum(rng.normal(size=steps)) + np.sin(
        2 * np.pi * np.arange(steps) / period
    )
    seen, p = rng.uniform(size=steps) > 0.1, np.array([0.5, 1, 1e-3, 1e-2])
    model = sm.tsa.UnobservedComponents(
        np.where(seen, y, np.nan), "lltrend", seasonal=period
    )
    d, F, H = model.k_states, np.array(model["transition"]), np.array(model["design"])
    model.ssm.initialize_known(np.zeros(d), 10 * np.eye(d))
    wanted = kalman_smoother.SMOOTHER_STATE | kalman_smoother.SMOOTHER_STATE_COV

    def noise(p):
        return jnp.diag(jnp.pad(p[1:], (0, d - 3)))

    def ours(p, y):
        chain = sx.StateSpace(F, noise(p), 10 * np.eye(d), steps=steps)
        return 0, chain, at_each_step(H, steps), y, p[0]

    def theirs(p):
        R = jnp.where(seen, p[0], 1e30)[:, None, None]
        parts = map(jnp.asarray, (np.zeros(d), 10 * np.eye(d), F, noise(p), H, R))
        return inference.make_lgssm_params(*parts)

    def smoothed(p, y):
        mean, cov = sx.observe(*ours(p, y), mask=seen)
        return mean, sx.variance(cov)

    def by_dynamax(p, y):
        found = inference.lgssm_smoother(theirs(p), y[:, None])
        variances = jnp.diagonal(found.smoothed_covariances, 0, 1, 2)
        return found.smoothed_means.ravel(), variances.ravel()

    def by_statsmodels():
        model.update(p)
        found = model.ssm.smooth(
            wanted, update_representation=False, update_filter=False
        )
        return found.smoothed_state.T.ravel(), np.diagonal(
            found.smoothed_state_cov
        ).ravel()

    def evidence(p, y):
        return sx.log_evidence(*ours(p, y), mask=seen)

    def dynamax_evidence(p, y):
        gaps = 0.5 * np.sum(~seen) * np.log(2e30 * np.pi)
        return inference.lgssm_filter(theirs(p), y[:, None]).marginal_loglik + gaps

    args = jnp.asarray(p), jnp.asarray(y)
    gradients = map(jax.value_and_grad, (evidence, dynamax_evidence))
    for work, pair, others, target in (
        (
            "Smoothed means and variances",
            (smoothed, by_dynamax),
            {"statsmodels": by_statsmodels},
            2,
        ),
        ("Likelihood and gradient", gradients, {}, 3),
    ):
        (mine, seconds), (peer, _) = (compiled(f, *args) for f in pair)
        calls = {
            "schurx": functools.partial(mine, *args),
            "dynamax": functools.partial(peer, *args),
        }
        times = race(calls | others, repeats=5, rtol=1e-5)  # dynamax adds jitter.
        own, work = times.pop("schurx"), f"{work}, {steps:,} steps, {d} states"
        for name, time in times.items():
            yield Row(work, own, name, time, "faster", target, "s", seconds)


def run():
    for n in (10**5, 10**6):
        yield from likelihood(n, 1, {"celerite2": 2, "tinygp": 15})
    for n, terms in ((1000, 1), (1000, 3), (10**5, 3)):
        yield from likelihood(n, terms, {"celerite2": None, "tinygp": 1})
    for period in (3, 12):
        yield from structural(period)
