"""Exact posteriors for the numbers as given, and the limits that a result must meet.

A variance must be within 10%, a mean within a tenth of a posterior standard deviation,
and a log density within 0.1 + 1e-4 of its size; or else within ten times what one
rounding of each input would change. A refusal is a fault wherever a plain Cholesky or
QR solve in the same dtype meets those limits.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import mpmath
import numpy as np
import scipy.linalg

DIGITS, ROUNDINGS = 80, 6
PARTS = ("mean", "variance", "evidence")


def convert(array, arithmetic):
    """The same numbers as "mpmath", "longdouble" or "float64"."""
    if arithmetic == "mpmath":
        return np.asarray(np.frompyfunc(mpmath.mpf, 1, 1)(np.asarray(array, float)))
    return np.asarray(array, arithmetic)


def invert(matrix):
    """The inverse of a definite matrix, in its own arithmetic."""
    if matrix.dtype == np.float64:
        return np.linalg.inv(matrix)
    both = np.c_[matrix, np.eye(len(matrix), dtype=int)]
    for i in range(len(matrix)):
        row = both[i] / both[i, i]
        both = both - np.outer(both[:, i], row)
        both[i] = row
    return both[:, len(matrix) :]


def read(H, x):
    """`H x`, for a matrix or for indices."""
    return x[H] if H.ndim == 1 else H @ x


def eliminate(K, H, residual, noise):
    """The mean's shift, the variances, each reading's pivot, and the distance.

    Readings are taken one at a time, which needs only + − × ÷. Nothing here needs `K`
    to be definite: rounding a smooth kernel leaves it slightly indefinite.
    """
    m, n = len(H), len(K)
    shift, variance, pivots, distance = 0 * K[0], np.diag(K), [], 0
    gains = np.zeros((min(m, n), n), K.dtype)
    for j, h in enumerate(H):
        along = (lambda x, h=h: x[h]) if H.ndim == 1 else (lambda x, h=h: h @ x)
        cross = along(K)
        if j > 0 and m <= n:
            cross = cross - (along(gains[:j].T) * pivots) @ gains[:j]
        pivots.append(along(cross) + noise[j])
        gain, surprise = cross / pivots[j], residual[j] - along(shift)
        # Keep whichever is smaller: the gains so far, or the covariance so far.
        if m <= n:
            gains[j] = gain
        else:
            K = K - np.outer(gain, cross)
        shift, variance = shift + gain * surprise, variance - gain * cross
        distance = distance + surprise**2 / pivots[j]
    return shift, variance, np.array(pivots, float), distance


def by_lu(K, H, residual, noise):
    """The same as `eliminate`, at LAPACK's speed."""
    cross = read(H, K)
    S = read(H, cross.T) + np.diag(noise)
    factor = scipy.linalg.lu_factor(S)
    solved = scipy.linalg.lu_solve(factor, np.c_[residual, cross])
    definite = scipy.linalg.lapack.dpotrf(S)[1] == 0
    return (
        solved[:, 0] @ cross,
        np.diag(K) - np.sum(cross * solved[:, 1:], axis=0),
        np.abs(np.diag(factor[0])) * (1 if definite else -1),
        residual @ solved[:, 0],
    )


def log_density(distance, log_determinant, m):
    return -0.5 * (float(distance) + float(log_determinant) + m * np.log(2 * np.pi))


def log_squares(triangle):
    return 2 * np.log(np.abs(np.diag(triangle))).sum()


def lower_solve(L, b):
    return scipy.linalg.solve_triangular(L, b, lower=True)


def by_covariance(matrix, precision, H, residual, noise):
    """Cholesky of `H K Hᵀ + R`."""
    K = scipy.linalg.inv(matrix) if precision else matrix
    L = scipy.linalg.cholesky(H @ K @ H.T + np.diag(noise), lower=True)
    W, z = lower_solve(L, H @ K), lower_solve(L, residual)
    evidence = log_density(z @ z, log_squares(L), len(z))
    return z @ W, np.diag(K) - np.sum(W**2, axis=0), evidence


def by_least_squares(matrix, precision, H, residual, noise, *, qr):
    """QR of the whitened readings over the prior's rows, or Cholesky of its square."""
    L, eye = (
        scipy.linalg.cholesky(matrix, lower=True),
        np.eye(len(matrix), dtype=H.dtype),
    )
    prior = L.T if precision else lower_solve(L, eye)
    A = np.r_[H / np.sqrt(noise)[:, None], prior]
    b = np.r_[residual / np.sqrt(noise), 0 * eye[0]]
    if qr:
        Q, R = scipy.linalg.qr(A, mode="economic")
        projected = Q.T @ b
    else:
        R = scipy.linalg.cholesky(A.T @ A)
        projected = lower_solve(R.T, A.T @ b)
    root = scipy.linalg.solve_triangular(R, eye)
    shift = scipy.linalg.solve_triangular(R, projected)
    volume = np.log(noise).sum() + log_squares(R) - log_squares(prior)
    evidence = log_density(np.sum((A @ shift - b) ** 2), volume, len(H))
    return shift, np.sum(root**2, axis=1), evidence


PLAIN = {
    "Cholesky of the readings": by_covariance,
    "Cholesky of the precision": functools.partial(by_least_squares, qr=False),
    "QR": functools.partial(by_least_squares, qr=True),
}


@dataclasses.dataclass
class Problem:
    """`y = H x + noise`, with every float array already rounded to one dtype.

    `assemble(*prior)` is the prior's covariance, or its precision. `arithmetic` must
    have enough digits for the problem.
    """

    label: str
    prior: tuple
    loc: np.ndarray
    H: np.ndarray
    y: np.ndarray
    noise: np.ndarray
    assemble: Callable = np.asarray
    precision: bool = False
    arithmetic: str = "mpmath"

    def solve(self, rng=None):
        """The exact answer, and whether the readings' covariance is definite.

        With `rng`, each input entry first moves by one rounding.
        """

        def given(array):
            if array.dtype.kind != "f":
                return array
            exact = convert(array, self.arithmetic)
            if rng is None:
                return exact
            signs = rng.choice([-1.0, 1.0], array.shape)
            if array.ndim > 1 and np.array_equal(array, array.mT):
                signs = np.tril(signs) + np.tril(signs, -1).mT
            return np.asarray(exact + exact * (signs * self.rounding))

        with mpmath.workdps(DIGITS):
            K = self.assemble(*map(given, self.prior))
            K = invert(K) if self.precision else K
            loc, H, y, noise = map(given, (self.loc, self.H, self.y, self.noise))
            quick = self.arithmetic == "float64" and len(H) <= len(K)
            shift, variance, pivots, distance = (by_lu if quick else eliminate)(
                K, H, y - read(H, loc), np.broadcast_to(noise, y.shape)
            )
            evidence = log_density(distance, np.log(np.abs(pivots)).sum(), len(y))
            answer = [np.array(x, float) for x in (loc + shift, variance, evidence)]
        return dict(zip(PARTS, answer, strict=True)), bool(np.all(pivots > 0))

    @property
    def rounding(self):
        return float(np.finfo(self.y.dtype).eps) / 2

    @functools.cached_property
    def solution(self):
        return self.solve()

    @property
    def exact(self):
        return self.solution[0]

    @functools.cached_property
    def sensitivity(self):
        """What one rounding of each input, and one of the output, would change."""
        rng = np.random.default_rng(0)
        moved = [self.solve(rng)[0] for _ in range(ROUNDINGS)]
        return {
            part: np.max([np.abs(other[part] - exact) for other in moved], axis=0)
            + self.rounding * np.abs(exact)
            for part, exact in self.exact.items()
        }

    def ratio(self, part, value):
        """The worst error as a multiple of its limit. Over 1 is wrong."""
        value, exact = np.asarray(value, float), self.exact[part]
        variance = np.maximum(self.exact["variance"], 0)
        if not np.isfinite(value).all():
            return np.inf
        if part == "variance" and np.any((value < 0) | (value == 0) & ~self.fixed()):
            return np.inf
        limit = {
            "mean": 0.1 * np.sqrt(variance),
            "variance": 0.1 * variance,
            "evidence": 0.1 + 1e-4 * np.abs(exact),
        }[part]
        error = np.abs(value - exact)
        if np.any(error > limit):  # Sensitivity is dear, and seldom needed.
            # Numbers that rounding left indefinite define no Gaussian. They are first
            # given a jitter, which starts at sixteen roundings.
            roundings = 10 if self.solution[1] else 10 * 16
            limit = np.maximum(limit, roundings * self.sensitivity[part])
        return float(np.max(error / np.maximum(limit, 1e-60)))

    def fixed(self):
        """The variables that exact data or a singular prior leave no freedom."""
        if np.all(self.noise > 0):
            return np.diag(self.assemble(*self.prior)) == 0
        return np.abs(self.exact["variance"]) < 10.0 ** (20 - DIGITS)

    @functools.cached_property
    def plain(self):
        """The answers of the plain methods that run to the end in this dtype."""
        matrix, answers = self.assemble(*self.prior), {}
        H = read(self.H, np.eye(len(matrix), dtype=matrix.dtype))
        noise = np.broadcast_to(self.noise, self.y.shape)
        for name, method in PLAIN.items():
            # SciPy raises ValueError, or its subclass LinAlgError, when it breaks down.
            with contextlib.suppress(ValueError), np.errstate(all="ignore"):
                shift, *rest = method(
                    matrix, self.precision, H, self.y - H @ self.loc, noise
                )
                assert shift.dtype == self.y.dtype
                answers[name] = dict(zip(PARTS, (self.loc + shift, *rest), strict=True))
        return answers

    def faults(self, mean, variance, evidence=None, *, may_refuse=True):
        """What is wrong with these results, one line each. All NaN is a refusal."""
        calls = [{"mean": mean, "variance": variance}]
        calls += [] if evidence is None else [{"evidence": evidence}]
        found = []
        for results in calls:
            refused = [part for part, x in results.items() if np.isnan(x).all()]
            for part, value in results.items():
                if part not in refused and (ratio := self.ratio(part, value)) > 1:
                    zero = part == "variance" and np.any(np.asarray(value) <= 0)
                    why = ", since some are not positive" if zero else ""
                    found.append(f"wrong {part}: {ratio:.3g} times the limit{why}")
            if refused and not may_refuse:
                found.append(f"refused {' and '.join(refused)}")
            elif refused and (rival := self.rival(results)):
                found.append(f"needlessly refused {' and '.join(refused)}: {rival}")
        return [f"{self.label}: {fault}" for fault in found]

    def rival(self, parts):
        """A plain method that meets the limits on all of `parts`, if there is one."""
        if "evidence" in parts and not self.solution[1]:
            return None  # The numbers as given have no density.
        for name, answer in self.plain.items():
            if (ratio := max(self.ratio(part, answer[part]) for part in parts)) <= 1:
                return f"{name} reaches {ratio:.3g} times the limit"
        return None


def dense_problem(label, K, H, y, noise, dtype, arithmetic="mpmath"):
    """A problem with a dense covariance and a zero mean, rounded to `dtype`."""
    K, y, noise = (np.asarray(array, dtype) for array in (K, y, noise))
    H = np.asarray(H, dtype if np.ndim(H) == 2 else int)
    return Problem(label, (K,), 0 * K[0], H, y, noise, arithmetic=arithmetic)
