"""Hold any operator against dense NumPy."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .._core.inputs import MatrixLike, as_square
from .._gaussian.densities import sample
from .problem import Problem

__all__ = ["OPERATIONS", "TRANSFORMATIONS", "check_operator"]

TRANSFORMATIONS = ("jit", "vmap", "grad", "jvp", "hessian")
# A variance from this many draws has a standard error of 0.28%.
_ROUNDS, _DRAWS = 64, 4096


OPERATIONS = (*Problem(2, np.float64).operations(), "sample")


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
    unknown = {*operations} - {*OPERATIONS}
    unknown |= {*transformations} - {*TRANSFORMATIONS, "eager"}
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
        operator, table = make(t), Problem(n, dtype, t).operations()
        return [flat(table[name][0](operator), jnp) for name in names]

    def theirs(t: float) -> list:
        K, table = matrix(t), Problem(n, dtype, np.float64(t)).operations()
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
    problem, key = Problem(n, one.dtype), jax.random.key(0)

    def draws(t: Any, key: Any) -> Any:
        return sample(key, Problem(n, one.dtype, t).loc, make(t), (_DRAWS,))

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
