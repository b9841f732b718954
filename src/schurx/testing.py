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
from ._gaussian.update import impute, log_evidence, observe
from ._linalg.functions import diag, inv, logdet, solve
from ._linalg.solver import StructuredSolver

__all__ = ["OPERATIONS", "TRANSFORMATIONS", "check_operator"]

TRANSFORMATIONS = ("jit", "vmap", "grad", "jvp", "hessian")
# A variance from this many draws has a standard error of 0.28%.
_ROUNDS, _DRAWS = 64, 4096


class _Problem:
    """Seeded inputs of size n, and each operation beside its dense formula.

    Every float input moves with `t`, so one derivative in `t` tests all arguments.
    """

    def __init__(self, n: int, dtype: DTypeLike, t: Any = 1.0):
        rng = np.random.default_rng(0)

        def moving(*shape: int) -> Any:
            start, slope = rng.normal(size=(2, *shape)).astype(dtype)
            return start + (t - 1) * slope / 2

        self.n, self.dtype, self.t = n, dtype, t
        self.loc, self.y, self.J = moving(n), moving(n), moving(2, n)
        # More than 64 rows, and over twice the variables, make a design tall.
        self.H, self.z = moving(2 * n + 65, n) / n**0.5, moving(2 * n + 65)
        self.order = rng.permutation(n)
        self.seen, self.free = self.order[: n // 2], np.sort(self.order[n // 2 :])
        self.mask = np.isin(np.arange(n), self.seen)

    def update(self, K: np.ndarray, H: Any, y: Any, noise: Any) -> tuple:
        """The textbook posterior mean, posterior covariance and log evidence."""
        H = np.eye(self.n)[H] if H.ndim == 1 else H
        R = noise if np.ndim(noise) == 2 else noise * np.eye(len(H))
        S, residual = H @ K @ H.T + R, y - H @ self.loc
        gain = np.linalg.solve(S, H @ K).T
        return self.loc + gain @ residual, K - gain @ H @ K, _density(S, residual)

    def readings(self) -> dict[str, tuple[Callable, Callable]]:
        """Arguments of `observe` after `loc`, beside those of `update`."""
        n, t, y, z, seen, mask = self.n, self.t, self.y, self.z, self.seen, self.mask
        noise, wide = 0.5 * t, self.H[: min(3, n)]
        m, again = len(wide), np.r_[seen, seen[:2]]
        # Every third reading is exact, but not the repeats at the end.
        some_zero = np.r_[np.arange(len(seen)) % 3, np.ones(len(seen[:2]))]
        some_zero = (some_zero / 2).astype(self.dtype)
        first_zero = t * np.arange(m, dtype=self.dtype)
        U, keep = self.J.T[seen], (np.arange(n) % 3 != 1).astype(self.dtype)
        gaps, shown = np.where(mask, 0, np.nan).astype(self.dtype), np.arange(m) != 1

        def diagonal(values: Any) -> Any:
            return lx.DiagonalLinearOperator(jnp.asarray(values))

        def plain(*model: Any) -> tuple[Callable, Callable]:
            return lambda A: (A, *model, None), lambda K: (K, *model)

        def low_rank(A: Any) -> tuple:
            shared = cov_transform(U, diagonal(np.ones(2, self.dtype)))
            return A, seen, y[seen], add_noise(shared, noise), None

        return {
            "": plain(seen, y[seen], noise),
            "_matrix": plain(wide, z[:m], noise),
            "_tall": plain(self.H, z, noise),
            "_exact_rows": plain(again, z[: len(again)], some_zero),
            "_traced_zero": plain(wide, z[:m], first_zero),
            "_structured_noise": (
                low_rank,
                lambda K: (K, seen, y[seen], U @ U.T + noise * np.eye(len(U))),
            ),
            "_masked": (
                lambda A: (A, None, y + gaps, noise, mask),
                lambda K: (K, seen, y[seen], noise),
            ),
            "_traced_mask": (
                lambda A: (A, wide, z[:m], noise, shown & (t > 0)),
                lambda K: (K, wide[shown], z[:m][shown], noise),
            ),
            "_singular": (
                lambda A: (
                    cov_transform(diagonal(keep), A),
                    *(seen, y[seen], noise, None),
                ),
                lambda K: (K * np.outer(keep, keep), seen, y[seen], noise),
            ),
        }

    def updates(self, ours: Callable, theirs: Callable) -> tuple[tuple, tuple]:
        """`observe` and `log_evidence` of one entry of `readings`."""

        def call(function: Callable, A: Any) -> Any:
            *model, mask = ours(A)
            return function(self.loc, *model, mask=mask)

        return (
            (
                lambda A: _moments(*call(observe, A)),
                lambda K: _dense_moments(*self.update(*theirs(K))),
            ),
            (lambda A: call(log_evidence, A), lambda K: self.update(*theirs(K))[2]),
        )

    def feedback(self) -> dict[str, tuple[Callable, Callable]]:
        """Results as priors, held against one joint update."""
        loc, y, seen, noise = self.loc, self.y, self.seen, 0.5 * self.t
        H, z = self.H[:2], self.z[:2]

        def first(A: Any) -> tuple[Any, Any]:
            return observe(loc, A, seen, y[seen], noise)

        def joint(K: np.ndarray, first_noise: Any) -> tuple:
            rows = np.r_[np.eye(self.n)[seen], H]
            noises = np.r_[np.full(len(seen), first_noise), noise, noise]
            return _dense_moments(*self.update(K, rows, np.r_[y[seen], z], noises))

        def density(K: np.ndarray) -> float:
            mean, cov, _ = self.update(K, seen, y[seen], noise)
            return _density(cov, y - mean)

        def pinned(A: Any) -> tuple:
            return _moments(*observe(*impute(loc, A, y, self.mask), H, z, noise))

        return {
            "observe_twice": (
                lambda A: _moments(*observe(*first(A), H, z, noise)),
                lambda K: joint(K, noise),
            ),
            "observe_imputed": (pinned, lambda K: joint(K, 0)),
            "posterior_log_prob": (lambda A: log_prob(*first(A), y), density),
        }

    def operations(self) -> dict[str, tuple[Callable, Callable]]:
        loc, y, J, seen, n = self.loc, self.y, self.J, self.seen, self.n
        noise = 0.5 * self.t

        def pinned(K: np.ndarray) -> tuple:
            return _dense_moments(*self.update(K, seen, y[seen], 0))

        def through_lineax(A: Any) -> Any:
            operator: Any = as_square(A, "A")
            solution = lx.linear_solve(operator, jnp.asarray(y), StructuredSolver())
            return solution.value, (2 * operator - operator.T).mv(jnp.asarray(y))

        def divergence(K: np.ndarray) -> float:
            Q = K + noise * np.eye(n)
            ratio = np.linalg.solve(Q, K)
            distance = (y - loc) @ np.linalg.solve(Q, y - loc)
            return 0.5 * (np.trace(ratio) - n + distance - np.linalg.slogdet(ratio)[1])

        table: dict[str, tuple[Callable, Callable]] = {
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
            "log_prob": (lambda A: log_prob(loc, A, y), lambda K: _density(K, y - loc)),
            "masked_log_prob": (
                lambda A: log_prob(loc, A, y, mask=self.mask),
                lambda K: _density(K[np.ix_(seen, seen)], (y - loc)[seen]),
            ),
            "conditional": (
                lambda A: _moments(*conditional(loc, A, seen, y[seen])),
                lambda K: [part[self.free] for part in pinned(K)],
            ),
            "marginal": (
                lambda A: marginal(loc, A, seen[:2])[1].as_matrix(),
                lambda K: K[np.ix_(seen[:2], seen[:2])],
            ),
            "impute": (lambda A: _moments(*impute(loc, A, y, self.mask)), pinned),
            "cov_transform": (
                lambda A: cov_transform(J, A).as_matrix(),
                lambda K: J @ K @ J.T,
            ),
            "kl": (
                lambda A: dist_kl_divergence(loc, A, y, add_noise(A, noise)),
                divergence,
            ),
        }
        for suffix, reading in self.readings().items():
            moments, evidence = self.updates(*reading)
            table |= {f"observe{suffix}": moments, f"log_evidence{suffix}": evidence}
        return table | self.feedback()


def _density(cov: np.ndarray, residual: np.ndarray) -> float:
    distance = residual @ np.linalg.solve(cov, residual)
    return -0.5 * (distance + np.linalg.slogdet(2 * np.pi * cov)[1])


def _moments(mean: Any, cov: Any) -> tuple:
    return mean, variance(cov)


def _dense_moments(mean: np.ndarray, cov: np.ndarray, _evidence: float) -> tuple:
    return mean, np.diag(cov)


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

    Means, data, designs and noise move with the operator's scalar, and derivatives in
    it are compared with finite differences of the NumPy answers. Each transformation
    and dtype compiles one program, so choose fewer for a quick check.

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
    n, one = len(matrix(1.0)), jnp.ones((), dtype)
    names = [name for name in OPERATIONS if name in operations and name != "sample"]
    single = dtype == np.float32
    # Seeded weights fold each result to one number, which keeps reverse mode cheap.
    weights = np.random.default_rng(1).uniform(0.5, 1.5, 2 * (n + 2) ** 2)

    def flat(result: Any, xp: Any) -> Any:
        return xp.concatenate([xp.ravel(part) for part in jax.tree.leaves(result)])

    def ours(t: Any) -> list:
        operator, table = make(t), _Problem(n, dtype, t).operations()
        return [flat(table[name][0](operator), jnp) for name in names]

    def theirs(t: float) -> list:
        K, table = matrix(t), _Problem(n, dtype, np.float64(t)).operations()
        return [flat(table[name][1](K), np) for name in names]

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
        results = ours(t)
        return folded(results, jnp), results

    derivatives = {
        "grad": jax.jacrev(scalars, has_aux=True),
        "jvp": jax.jacfwd(scalars, has_aux=True),
        "hessian": jax.hessian(scalars, has_aux=True),
    }
    for label in transformations if names else ():
        if label in _ORDERS:
            slopes, values = jax.jit(derivatives[label])(one)
            compare(label, slopes, slope(_ORDERS[label]), 1e-6)
            # An exact reading is softened a little more for each order of derivative.
            bias = 1e-7 if label == "hessian" else 1e-8
            compare(f"{label} (its value)", values, theirs(1.0), bias)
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
        _check_draws(make, matrix(1.0), one, "grad" in transformations)


_ORDERS = {"grad": 1, "jvp": 1, "hessian": 2}


def _check_batch(make: Callable, matrix: Callable, dtype: np.dtype) -> None:
    """An operator that `vmap` returned must know that it is a batch."""
    scalars = jnp.array([1.0, 1.1], dtype)
    batch = eqx.filter_vmap(lambda t: as_square(make(t), "build"))(scalars)
    assert batch.is_batched(), "`is_batched` is false for the result of vmap"
    expected = np.stack([matrix(1.0), matrix(1.1)])
    bound = 1e4 * np.finfo(dtype).eps * np.abs(expected).max()
    np.testing.assert_allclose(batch.as_matrix(), expected, 0, bound, False, "a batch")


def _check_draws(make: Callable, cov: np.ndarray, one: Any, gradient: bool) -> None:
    """Draws must have the right moments, and a gradient that matches their change."""
    n, where = len(cov), f"sample in {one.dtype}"
    problem, key = _Problem(n, one.dtype), jax.random.key(0)

    def draws(t: Any, key: Any) -> Any:
        return sample(key, _Problem(n, one.dtype, t).loc, make(t), (_DRAWS,))

    def total(t: Any) -> Any:
        return jnp.sum(draws(t, key)[:8] * problem.y)

    compiled, count = eqx.filter_jit(draws), _ROUNDS * _DRAWS
    mean, second = np.zeros(n), np.zeros((n, n))
    for each in jax.random.split(key, _ROUNDS):
        values = np.asarray(compiled(one, each))
        assert values.dtype == one.dtype, f"{where} gave {values.dtype}"
        centred = values.astype(float) - problem.loc
        mean += centred.sum(axis=0) / count
        second += centred.T @ centred / count

    # Errors are read in each variable's own units, and along each principal axis: the
    # first finds a wrong entry, the second a wrong direction of small variance.
    scale = 1 / np.sqrt(np.diag(cov))
    spread, axes = np.linalg.eigh(cov * np.outer(scale, scale))
    whiten = (axes / np.sqrt(np.maximum(spread, 1e-6))).T * scale
    for units in (np.diag(scale), whiten):
        error = np.abs(units @ (second - cov) @ units.T).max()
        assert error < 6 * np.sqrt(2 / count), (
            f"{where} has the wrong covariance, by {error:.1%}"
        )
    assert np.abs(scale * mean).max() < 6 / count**0.5, f"{where} has the wrong mean"

    if gradient:
        step = 1e-2 if one.dtype == np.float32 else 1e-5
        change = np.asarray(compiled(one + step, key) - compiled(one - step, key))
        np.testing.assert_allclose(
            jax.jit(jax.grad(total))(one),
            (change[:8] * problem.y).sum() / (2 * step),
            10 * step,
            10 * step,
            False,
            "sample under grad",
        )
