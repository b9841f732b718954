"""The posterior mean of a Gaussian process at 1000 new points, from noisy values at
20,000 random points of the unit cube: Matérn 3/2 kernel of length 0.5, noise variance
0.01. No library stores the kernel matrix. Each solves to a relative residual of 1e-4,
which NumPy then confirms, and building the preconditioner is part of the time.
GPyTorch's own preconditioner evaluates the whole of a lazy kernel for every pivot, and
CoLA has none, so both get a hand-written Nyström preconditioner of the rank that schurx
uses, and the block size that was fastest for them. CoLA's own kernel operator fails
under `jit`, so its CG runs on a hand-tuned JAX product, compiled as one program.
GPyTorch runs without KeOps, and keeps freed memory, which halves its time.
Memory is the peak of a fresh process, Python and JAX included.
"""

import math
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import cdist

import schurx as sx

from .harness import Row, assert_same, compiled, in_pytorch, isolated, timed

LENGTH, NOISE, RESIDUAL, RANK = 0.5, 0.01, 1e-4, 1024


def matern(x, z, length=LENGTH):
    # The tiny term keeps the square root differentiable where the points coincide.
    r = jnp.sqrt(3 * jnp.sum((x - z) ** 2) + 1e-300) / length
    return (1 + r) * jnp.exp(-r)


def numpy_product(X, Z, v, length=LENGTH):
    parts = []
    for rows in np.array_split(X, -(-len(X) // 16)):
        r = np.sqrt(3) / length * cdist(rows, Z)
        parts.append(((1 + r) * np.exp(-r)) @ v)
    return np.concatenate(parts)


def problem(n):
    rng = np.random.default_rng(0)
    X, X_new = rng.random((n, 3)), rng.random((1000, 3))
    signal = np.sin(6 * X[:, 0]) * np.cos(4 * X[:, 1]) + X[:, 2] ** 2
    return X, signal + np.sqrt(NOISE) * rng.normal(size=n), X_new


def with_schurx(X, y, X_new, rank):
    cov = sx.Iterative(sx.KernelOperator(matern, X), rtol=RESIDUAL, rank=rank)
    weights = sx.solve(sx.add_noise(cov, NOISE), y)
    return sx.KernelOperator(matern, X_new, X).mv(weights), weights


def with_cola(X, y, X_new, rank):
    import cola
    from cola.linalg.inverse.cg import cg

    def block(A, B):
        # A sum over a coordinate axis would be several times slower.
        squares = sum((A[:, None, i] - B[:, i]) ** 2 for i in range(3))
        r = jnp.sqrt(3 * squares) / LENGTH
        return (1 + r) * jnp.exp(-r)

    n = len(X)

    def product(V):
        rows = X.reshape(-1, math.gcd(n, 40), 3)
        return jax.lax.map(lambda A: block(A, X) @ V, rows).reshape(V.shape)

    K = cola.ops.LinearOperator(X.dtype, (n, n), matmat=product)
    cross = block(X[:rank], X)
    core = jax.scipy.linalg.cholesky(
        NOISE * cross[:, :rank] + cross @ cross.T, lower=True
    )
    Q = jax.scipy.linalg.solve_triangular(core, cross, lower=True)
    P = cola.ops.LinearOperator(
        X.dtype, (n, n), matmat=lambda r: (r - ((Q @ r).T @ Q).T) / NOISE
    )
    A = cola.ops.Sum(K, cola.ops.Diagonal(jnp.full(n, NOISE)))
    # CoLA stops at twice its `tol`.
    weights, _ = cg(A, y, P=P, tol=RESIDUAL / 2)
    return block(X_new, X) @ weights, weights


def posterior_mean(n, repeats):
    X, y, X_new = data = problem(n)
    rank = min(RANK, n // 4)
    ours, compile_seconds = compiled(lambda *a: with_schurx(*a, rank), *data)
    cola, _ = compiled(lambda *a: with_cola(*a, rank), *data)
    calls = {"schurx": lambda: ours(*data), "CoLA": lambda: cola(*data)}
    runs = [{name: timed(call) for name, call in calls.items()} for _ in range(repeats)]
    results = {name: result for name, (result, _) in runs[0].items()}
    seconds = {name: statistics.median(run[name][1] for run in runs) for name in calls}
    results["GPyTorch"], seconds["GPyTorch"] = in_pytorch(
        "posterior_mean", *data, rank, LENGTH, NOISE, RESIDUAL, repeats=repeats
    )
    weights = np.stack([weights for _, weights in results.values()], axis=1)
    residuals = numpy_product(X, X, weights) + NOISE * weights - y[:, None]
    assert np.all(np.linalg.norm(residuals, axis=0) <= RESIDUAL * np.linalg.norm(y))
    for mean, _ in results.values():
        assert_same(results["schurx"][0], mean, rtol=10 * RESIDUAL)
    return seconds, compile_seconds


def product_and_gradient(n):
    X, v, _ = problem(n)
    # The loss reads 20 entries, so that NumPy can check it. Its weights are an
    # argument: the compiled program does the work of all n.
    u = np.where(np.arange(n) < 20, 1.0, 0.0)

    def loss(length, X, u, v):
        return u @ sx.KernelOperator(lambda x, z: matern(x, z, length), X).mv(v)

    executable, _ = compiled(jax.value_and_grad(loss), LENGTH, X, u, v)
    result, seconds = timed(lambda: executable(LENGTH, X, u, v))
    below, at, above = (
        numpy_product(X[:20], X, v, LENGTH + h).sum() for h in (-1e-5, 0, 1e-5)
    )
    assert_same(result, (at, (above - below) / 2e-5), rtol=1e-6)
    return seconds


def run(n=20_000, n_product=100_000, repeats=3):
    (seconds, compile_seconds), _ = isolated(posterior_mean, n, repeats)
    for peer, target in [("GPyTorch", 2), ("CoLA", 1)]:
        yield Row(
            f"Matrix-free GP posterior mean, n = {n:,}",
            seconds["schurx"],
            peer,
            seconds[peer],
            target=target,
            compile_seconds=compile_seconds,
        )
    seconds, peak = isolated(product_and_gradient, n_product)
    work = f"Kernel product and its gradient, n = {n_product:,}"
    yield Row(f"{work}: memory", peak, kind="under", target=2, unit="GB")
    yield Row(work, seconds)
