"""The peers that need PyTorch. They run in an environment of their own, with no JAX.

This program reads a pickled name and arguments, and writes the result and its seconds.
"""

import ctypes
import math
import pickle
import platform
import statistics
import sys
import time
import warnings

import gpytorch
import linear_operator
import torch
from linear_operator import operators


def grid_density(parameters, lags, y):
    parameters.requires_grad_().grad = None
    scaled = (3**0.5 * lags / length for length in parameters[:2])
    sides = ((1 + r) * torch.exp(-r) for r in scaled)
    noise = operators.ConstantDiagLinearOperator(parameters[2:], len(y))
    cov = operators.KroneckerProductLinearOperator(*sides) + noise
    with linear_operator.settings.max_cholesky_size(len(lags)):
        distance, logdet = cov.inv_quad_logdet(y[:, None], logdet=True)
        value = -0.5 * (distance + logdet + len(y) * math.log(2 * math.pi))
        value.backward()
    return value.item(), parameters.grad.numpy()


def posterior_mean(X, y, X_new, rank, length, noise, residual):
    kernel = gpytorch.kernels.MaternKernel(nu=1.5).double()
    kernel.lengthscale = torch.tensor(length, dtype=X.dtype)

    def nystrom(_):
        cross = kernel(X[:rank], X).to_dense()
        core = torch.linalg.cholesky(noise * cross[:, :rank] + cross @ cross.T)
        Q = torch.linalg.solve_triangular(core, cross, upper=False)
        return lambda r: (r - Q.T @ (Q @ r)) / noise, None, None

    with (
        # Blocked products are deprecated in favour of KeOps, a separate compiler.
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
        torch.no_grad(),
        gpytorch.beta_features.checkpoint_kernel(64),
        gpytorch.settings.cg_tolerance(residual),
        gpytorch.settings.max_cholesky_size(0),
    ):
        diagonal = operators.DiagLinearOperator(torch.full_like(y, noise))
        A = operators.AddedDiagLinearOperator(
            kernel(X), diagonal, preconditioner_override=nystrom
        )
        weights = A.solve(y)
        return (kernel(X_new, X) @ weights).numpy(), weights.numpy()


def versions():
    return {"torch": str(torch.__version__), "gpytorch": gpytorch.__version__}


def keep_freed_memory():
    """Page faults on its temporaries would otherwise double GPyTorch's time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


if __name__ == "__main__":
    name, args, repeats = pickle.load(sys.stdin.buffer)
    args = [torch.tensor(x) if hasattr(x, "shape") else x for x in args]
    keep_freed_memory()
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = globals()[name](*args)
        seconds.append(time.perf_counter() - start)
    pickle.dump((result, statistics.median(seconds)), sys.stdout.buffer)
