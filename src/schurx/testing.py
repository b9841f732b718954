"""Hold any operator against dense NumPy."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.typing import DTypeLike

from ._core.inputs import MatrixLike, as_square
from ._gaussian.conditioning import conditional, marginal
from ._gaussian.densities import dist_kl_divergence, log_prob, sample, variance
from ._gaussian.transform import add_noise, cov_transform
from ._gaussian.updates import impute, log_evidence, observe
from ._linalg.functions import diag, inv, logdet, solve
from ._linalg.solver import StructuredSolver

__all__ = ["OPERATIONS", "TRANSFORMATIONS", "check_operator"]

TRANSFORMATIONS = ("jit", "vmap", "grad", "jvp", "hessian")
_DRAWS = 4000


class _Problem:
    """Seeded inputs of size n, and each operation beside its dense formula."""

    def __init__(self, n: int, dtype: DTypeLike):
        rng = np.random.default_rng(0)
        self.loc, self.y = rng.normal(size=(2, n)).astype(dtype)
        self.J = rng.normal(size=(2, n)).astype(dtype)
        self.order = rng.permutation(n)
        self.seen, self.free = self.order[: n // 2], np.sort(self.order[n // 2 :])
        self.mask = np.isin(np.arange(n), self.seen)

    def posterior(self, K: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
        b = self.seen
        gain = np.linalg.solve(K[np.ix_(b, b)] + noise * np.eye(len(b)), K[b]).T
        return self.loc + gain @ (self.y - self.loc)[b], np.diag(K - gain @ K[b])

    def density(self, K: np.ndarray, rows: np.ndarray) -> float:
        block, residual = K[np.ix_(rows, rows)], (self.y - self.loc)[rows]
        distance = residual @ np.linalg.solve(block, residual)
        return -0.5 * (distance + np.linalg.slogdet(2 * np.pi * block)[1])

    def operations(self) -> dict[str, tuple[Callable, Callable]]:
        loc, y, J, seen, n = self.loc, self.y, self.J, self.seen, len(self.loc)
        model = seen, y[seen], 0.5

        def moments(mean: Any, cov: Any) -> tuple:
            return mean, variance(cov)

        def through_lineax(A: Any) -> Any:
            operator: Any = as_square(A, "A")
            solution = lx.linear_solve(operator, jnp.asarray(y), StructuredSolver())
            return solution.value, (2 * operator - operator.T).mv(jnp.asarray(y))

        def divergence(K: np.ndarray) -> float:
            Q = K + 0.5 * np.eye(n)
            ratio = np.linalg.solve(Q, K)
            distance = (y - loc) @ np.linalg.solve(Q, y - loc)
            return 0.5 * (np.trace(ratio) - n + distance - np.linalg.slogdet(ratio)[1])

        return {
            "matrix": (
                lambda A: (as_square(A, "A").as_matrix(), diag(A)),
                lambda K: (K, np.diag(K)),
            ),
            "lineax": (through_lineax, lambda K: (np.linalg.solve(K, y), K @ y)),
            "solve": (lambda A: solve(A, J.T), lambda K: np.linalg.solve(K, J.T)),
            "logdet": (logdet, lambda K: np.linalg.slogdet(K)[1]),
            "inverse_variance": (
                lambda A: variance(inv(A)),
                lambda K: np.diag(np.linalg.inv(K)),
            ),
            "log_prob": (
                lambda A: log_prob(loc, A, y),
                lambda K: self.density(K, self.order),
            ),
            "masked_log_prob": (
                lambda A: log_prob(loc, A, y, mask=self.mask),
                lambda K: self.density(K, seen),
            ),
            "conditional": (
                lambda A: moments(*conditional(loc, A, seen, y[seen])),
                lambda K: [part[self.free] for part in self.posterior(K, 0)],
            ),
            "marginal": (
                lambda A: marginal(loc, A, seen[:2])[1].as_matrix(),
                lambda K: K[np.ix_(seen[:2], seen[:2])],
            ),
            "observe": (
                lambda A: moments(*observe(loc, A, *model)),
                lambda K: self.posterior(K, 0.5),
            ),
            "log_evidence": (
                lambda A: log_evidence(loc, A, *model),
                lambda K: self.density(K + 0.5 * np.eye(n), seen),
            ),
            "impute": (
                lambda A: moments(*impute(loc, A, y, self.mask)),
                lambda K: self.posterior(K, 0),
            ),
            "cov_transform": (
                lambda A: cov_transform(J, A).as_matrix(),
                lambda K: J @ K @ J.T,
            ),
            "kl": (
                lambda A: dist_kl_divergence(loc, A, y, add_noise(A, 0.5)),
                divergence,
            ),
        }


OPERATIONS = (*_Problem(2, np.float64).operations(), "sample")


def check_operator(
    build: MatrixLike | Callable[[Any], MatrixLike],
    dense: Any = None,
    *,
    operations: Collection[str] = OPERATIONS,
    transformations: Collection[str] = TRANSFORMATIONS,
    dtypes: Sequence[DTypeLike] = (np.float64, np.float32),
) -> None:
    """Raise `AssertionError` unless a positive definite operator matches dense NumPy.

    Derivatives are compared with finite differences of the NumPy answers. Each
    transformation and dtype compiles one program, so choose fewer for a quick check.

    Args:
        build: A function from a scalar near 1 to the operator, in that scalar's dtype.
            An operator itself stands for its multiples. Keep it small and well
            conditioned.
        dense: The same as a function to a NumPy matrix, or that matrix itself. The
            default is the operator's `as_matrix()`.
        operations: Names from `OPERATIONS`.
        transformations: Names from `TRANSFORMATIONS`, or "eager". They run in the first
            dtype; the others run under `jit` alone.
        dtypes: float64 needs `jax_enable_x64`, and is left out without it.

    Examples:
        >>> import jax.numpy as jnp, lineax as lx, numpy as np
        >>> from schurx.testing import check_operator
        >>> check_operator(
        ...     lambda t: lx.DiagonalLinearOperator(jnp.stack([t, t**2])),
        ...     lambda t: np.diag([t, t**2]),
        ...     operations=["logdet"],
        ... )
    """
    unknown = {*operations} - {*OPERATIONS} | {*transformations} - {
        *TRANSFORMATIONS,
        "eager",
    }
    if unknown:
        raise ValueError(f"Unknown operations or transformations: {sorted(unknown)}.")
    make = (
        build if callable(build) else lambda t: t * as_square(build, "build", t.dtype)
    )
    usable = [d for d in dtypes if jax.dtypes.canonicalize_dtype(d) == d]
    if not usable:
        raise ValueError("`dtypes` holds no type that JAX has enabled.")
    as_matrix = jax.jit(lambda t: as_square(make(t), "build").as_matrix())

    def matrix(t: float) -> np.ndarray:
        if dense is None:
            return np.asarray(as_matrix(np.asarray(t, usable[0])), np.float64)
        return np.asarray(dense(t) if callable(dense) else t * np.asarray(dense), float)

    for position, dtype in enumerate(usable):
        chosen = ("jit",) if position else transformations
        _check(make, matrix, operations, chosen, np.dtype(dtype))


def _check(
    make: Callable,
    matrix: Callable[[float], np.ndarray],
    operations: Collection[str],
    transformations: Collection[str],
    dtype: np.dtype,
) -> None:
    problem = _Problem(len(matrix(1.0)), dtype)
    table = {k: v for k, v in problem.operations().items() if k in operations}
    names, one = list(table), jnp.ones((), dtype)
    single = dtype == np.float32
    # Seeded weights fold each result to one number, which keeps reverse mode cheap.
    weights = np.random.default_rng(1).uniform(0.5, 1.5, 2 * (len(problem.y) + 2) ** 2)

    def flat(result: Any, xp: Any) -> Any:
        return xp.concatenate([xp.ravel(part) for part in jax.tree.leaves(result)])

    def ours(t: Any) -> list:
        operator = make(t)
        return [flat(run(operator), jnp) for run, _ in table.values()]

    def theirs(t: float) -> list:
        return [flat(formula(matrix(t)), np) for _, formula in table.values()]

    def folded(results: list, xp: Any) -> Any:
        return xp.stack(
            [part @ weights[: len(part)].astype(part.dtype) for part in results]
        )

    def compare(label: str, actual: Any, expected: Any, tolerance: float) -> None:
        for name, got, wanted in zip(names, actual, expected, strict=True):
            where = f"{name} under {label} in {dtype}"
            assert got.dtype == dtype, f"{where} gave {got.dtype}"
            bound = (
                max(tolerance, 1e-2 if label in _ORDERS else 2e-3)
                if single
                else tolerance
            ) * max(np.abs(wanted).max(), 1)
            np.testing.assert_allclose(got, wanted, 0, bound, False, where)

    def slope(order: int) -> np.ndarray:
        step = 0.03 if single else 2e-3
        stencil = [[1, -8, 0, 8, -1], [-1, 16, -30, 16, -1]][order - 1]
        values = [folded(theirs(1 + step * k), np) for k in range(-2, 3)]
        return np.array(stencil) @ np.array(values) / (12 * step**order)

    def scalars(t: Any) -> Any:
        return folded(ours(t), jnp)

    derivatives = {
        "grad": jax.jacrev(scalars),
        "jvp": jax.jacfwd(scalars),
        "hessian": jax.hessian(scalars),
    }
    for label in transformations if names else ():
        if label in _ORDERS:
            compare(
                label, jax.jit(derivatives[label])(one), slope(_ORDERS[label]), 1e-6
            )
        elif label == "vmap":
            batch = jax.jit(jax.vmap(ours))(jnp.array([1.0, 1.1], dtype))
            expected = map(np.stack, zip(theirs(1.0), theirs(1.1), strict=True))
            compare(label, batch, list(expected), 1e-8)
        else:
            compare(
                label,
                (jax.jit(ours) if label == "jit" else ours)(one),
                theirs(1.0),
                1e-8,
            )
    if "vmap" in transformations and "matrix" in operations:
        _check_batch(make, matrix, dtype)
    if "sample" in operations:
        _check_draws(make, matrix(1.0), problem, one, "grad" in transformations)


_ORDERS = {"grad": 1, "jvp": 1, "hessian": 2}


def _check_batch(make: Callable, matrix: Callable, dtype: np.dtype) -> None:
    """An operator that `vmap` returned must know that it is a batch."""
    scalars = jnp.array([1.0, 1.1], dtype)
    batch = eqx.filter_vmap(lambda t: as_square(make(t), "build"))(scalars)
    assert batch.is_batched(), "`is_batched` is false for the result of vmap"
    expected = np.stack([matrix(1.0), matrix(1.1)])
    bound = 1e4 * np.finfo(dtype).eps * np.abs(expected).max()
    np.testing.assert_allclose(batch.as_matrix(), expected, 0, bound, False, "a batch")


def _check_draws(
    make: Callable, cov: np.ndarray, problem: _Problem, one: Any, gradient: bool
) -> None:
    """Whitened draws must be white, and their gradient must match their change."""

    def draws(t: Any) -> Any:
        return sample(jax.random.key(0), problem.loc, make(t), (_DRAWS,))

    def total(t: Any) -> Any:
        return jnp.sum(draws(t)[:8] * problem.y)

    compiled = eqx.filter_jit(draws)
    values = np.asarray(compiled(one))
    assert values.dtype == one.dtype, f"sample in {one.dtype} gave {values.dtype}"
    white = np.linalg.solve(np.linalg.cholesky(cov), (values - problem.loc).T)
    error = np.abs(white @ white.T / _DRAWS - np.eye(len(cov))).max()
    assert error < 7 / np.sqrt(_DRAWS), (
        f"sample in {one.dtype} has the wrong covariance"
    )
    if gradient:
        step = 1e-2 if one.dtype == np.float32 else 1e-5
        change = np.asarray(compiled(one + step) - compiled(one - step))[:8] * problem.y
        np.testing.assert_allclose(
            jax.jit(jax.grad(total))(one),
            change.sum() / (2 * step),
            10 * step,
            10 * step,
            False,
            "sample under grad",
        )
