"""Each public call on one operator, beside its formula in dense NumPy."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.typing import DTypeLike

from .._core.flat import flat
from .._core.inputs import as_square
from .._gaussian.conditioning import conditional, marginal
from .._gaussian.densities import dist_kl_divergence, leave_one_out, log_prob, variance
from .._gaussian.prediction import predict
from .._gaussian.roots import root
from .._gaussian.transform import add_noise, cov_transform
from .._gaussian.update import impute, log_evidence, observe
from .._linalg.functions import diag, entries, inv, logdet, solve
from .._linalg.solver import StructuredSolver


class Problem:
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
        self.F = 1 + moving(n, min(2, n // 2)) / 2

    def update(self, K: np.ndarray, H: Any, y: Any, noise: Any, F: Any = None) -> tuple:
        """The textbook posterior mean, posterior covariance and log evidence.

        `F` is a flat trend, which borders the system as in universal kriging.
        """
        H = np.eye(self.n)[H] if H.ndim == 1 else H
        R = noise if np.ndim(noise) == 2 else noise * np.eye(len(H))
        F = np.zeros((self.n, 0)) if F is None else F
        S, residual = H @ K @ H.T + R, y - H @ self.loc
        cross = np.r_[H @ K, F.T]
        gain = np.linalg.solve(_bordered(S, H @ F), cross).T
        mean = self.loc + gain[:, : len(H)] @ residual
        return mean, K - gain @ cross, _density(S, residual, H @ F)

    def with_trend(self, A: Any) -> Any:
        return as_square(A, "A") + flat(self.F)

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

        def trended(*model: Any) -> tuple[Callable, Callable]:
            return (
                lambda A: (self.with_trend(A), *model, None),
                lambda K: (K, *model, self.F),
            )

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
            "_flat": trended(again, z[: len(again)], noise),
            "_flat_exact": trended(seen, y[seen], 0),
            "_flat_matrix": trended(wide, z[:m], noise),
            "_flat_tall": trended(self.H, z, noise),
            "_flat_masked": (
                lambda A: (self.with_trend(A), None, y + gaps, noise, mask),
                lambda K: (K, seen, y[seen], noise, self.F),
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

        def joint(K: np.ndarray, first_noise: Any, F: Any = None) -> tuple:
            rows = np.r_[np.eye(self.n)[seen], H]
            noises = np.r_[np.full(len(seen), first_noise), noise, noise]
            return _dense_moments(*self.update(K, rows, np.r_[y[seen], z], noises, F))

        def density(K: np.ndarray) -> float:
            mean, cov, _ = self.update(K, seen, y[seen], noise)
            return _density(cov, y - mean)

        def pinned(A: Any) -> tuple:
            return _moments(*observe(*impute(loc, A, y, self.mask), H, z, noise))

        def still_flat(A: Any) -> tuple:
            once = observe(loc, self.with_trend(A), H[:1], z[:1], noise)
            twice = observe(*once, H[1:], z[1:], noise)
            return _moments(*observe(*twice, seen, y[seen], noise))

        return {
            "observe_flat_in_turn": (still_flat, lambda K: joint(K, noise, self.F)),
            "observe_twice": (
                lambda A: _moments(*observe(*first(A), H, z, noise)),
                lambda K: joint(K, noise),
            ),
            "observe_imputed": (pinned, lambda K: joint(K, 0)),
            "posterior_log_prob": (lambda A: log_prob(*first(A), y), density),
        }

    def predictions(self) -> dict[str, tuple[Callable, Callable]]:
        """Of `J x` from a reading of every variable, and of each from the rest."""
        n, loc, y, J, F, noise = self.n, self.loc, self.y, self.J, self.F, 0.5 * self.t

        def ours(A: Any, trend: Any) -> tuple:
            blocks = cov_transform(J, A), (as_square(A, "A") @ J.T).T
            return _moments(
                *predict(*blocks, add_noise(A, noise), y - loc, trend=trend)
            )

        def theirs(K: np.ndarray, F: Any) -> tuple:
            mean, cov, _ = self.update(K, np.arange(n), y, noise, F)
            return J @ (mean - loc), np.diag(J @ cov @ J.T)

        def left_out(K: np.ndarray, F: Any) -> np.ndarray:
            others = [np.delete(np.arange(n), i) for i in range(n)]
            fits = (self.update(K, rest, y[rest], 0, F) for rest in others)
            return np.transpose(
                [(m[i], cov[i, i]) for i, (m, cov, _) in enumerate(fits)]
            )

        return {
            "predict": (lambda A: ours(A, None), lambda K: theirs(K, None)),
            "predict_trend": (lambda A: ours(A, (J @ F, F)), lambda K: theirs(K, F)),
            "leave_one_out": (
                lambda A: leave_one_out(loc, A, y),
                lambda K: left_out(K, None),
            ),
            "leave_one_out_flat": (
                lambda A: leave_one_out(loc, self.with_trend(A), y),
                lambda K: left_out(K, F),
            ),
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

        def squared_root(A: Any) -> tuple:
            R = root(A)
            return R @ (R.T @ J.T), R.as_matrix() @ R.as_matrix()[0]

        def batch(A: Any) -> tuple:
            model = loc, A, seen, jnp.stack([y, 2 * y])[:, seen], noise
            return *_moments(*observe(*model)), log_evidence(*model)

        def one_by_one(K: np.ndarray) -> tuple:
            fits = (self.update(K, seen, k * y[seen], noise) for k in (1, 2))
            means, covs, evidences = zip(*fits, strict=True)
            return np.stack(means), np.diag(covs[0]), np.stack(evidences)

        table: dict[str, tuple[Callable, Callable]] = {
            "matrix": (
                lambda A: (as_square(A, "A").as_matrix(), diag(A)),
                lambda K: (K, np.diag(K)),
            ),
            "entries": (
                lambda A: entries(A, self.order[:, None], self.order[:2]),
                lambda K: K[self.order[:, None], self.order[:2]],
            ),
            "lineax": (through_lineax, lambda K: (np.linalg.solve(K, y), K @ y)),
            "solve": (lambda A: solve(A, J.T), lambda K: np.linalg.solve(K, J.T)),
            "logdet": (logdet, lambda K: np.linalg.slogdet(K)[1]),
            "inverse_variance": (
                lambda A: variance(inv(A)),
                lambda K: np.diag(np.linalg.inv(K)),
            ),
            "log_prob": (lambda A: log_prob(loc, A, y), lambda K: _density(K, y - loc)),
            "log_prob_flat": (
                lambda A: log_prob(loc, self.with_trend(A), y),
                lambda K: _density(K, y - loc, self.F),
            ),
            "root": (squared_root, lambda K: (K @ J.T, K[0])),
            "log_evidence_and_observe_batch": (batch, one_by_one),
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
        return table | self.feedback() | self.predictions()


def _bordered(cov: np.ndarray, F: np.ndarray) -> np.ndarray:
    return np.block([[cov, F], [F.T, np.zeros((F.shape[1],) * 2)]])


def _density(cov: np.ndarray, residual: np.ndarray, F: Any = None) -> float:
    F = np.zeros((len(cov), 0)) if F is None else F
    (n, k), system = F.shape, _bordered(cov, F)
    distance = residual @ np.linalg.solve(system, np.pad(residual, (0, k)))[:n]
    volume = np.linalg.slogdet(system)[1] + (n - k) * np.log(2 * np.pi)
    return -0.5 * (distance + volume)


def _moments(mean: Any, cov: Any) -> tuple:
    return mean, variance(cov)


def _dense_moments(mean: np.ndarray, cov: np.ndarray, _evidence: float) -> tuple:
    return mean, np.diag(cov)
