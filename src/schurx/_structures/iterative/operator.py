"""The wrapper that asks for matrix-free methods."""

import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key, PRNGKeyArray

from ..._core import general
from ..._core.algebra import Sum, scale
from ..._core.diagonal import Diagonal
from ..._core.factor import Columns, Factor, Need, Scalar, Vector
from ..._core.inputs import MatrixLike, as_covariance
from ..._core.operator import Operator, Wrapper
from ..._core.refusal import Guard
from ..._core.restriction import masked, submatrix
from ..._core.rows import Rows
from ..._numerics import sizes
from ..._numerics.roundoff import epsilon
from ..._numerics.sharding import device_count
from .entries import has_cheap_diagonal, rough_diagonal, sampled_rows
from .factor import IterativeFactor, converged, jitter_for, probe_keys
from .methods import Stopping

T = TypeVar("T")


class Iterative(Wrapper):
    """A positive (semi)definite `A`, solved by preconditioned conjugate gradients.

    Only products with `A` and a few of its columns are used. Every solve's residual is
    verified, and one that does not converge is refused. Noise, scalings, submatrices,
    masks and `H A Hᵀ` all stay `Iterative`.

    Args:
        A: A square matrix of any kind.
        key: Allows estimates: of the log-determinant, its derivatives, and more than
            `probes` variances at once. See `standard_error`.
        rtol: The relative residual that a solve must reach. The default aims for
            1e-10 (1e-5 in float32), and takes up to 1e-6 (1e-4) if round-off stops it.
        max_steps: The most products that one iteration may take.
        rank: Columns in the pivoted-Cholesky preconditioner, which takes O(n rank²)
            time and O(n rank) memory. The default grows with n, from 256 to 1024, and
            shrinks again to keep within 2²⁵ numbers a device. 0 leaves only a
            diagonal scaling, which is best when products are cheap.
        probes: Random vectors in an estimate, whose error falls as their square root.

    Examples:
        >>> import jax.numpy as jnp, schurx as sx
        >>> K = sx.KernelOperator(lambda x, z: jnp.exp(-((x - z) ** 2)), [0, 1, 2])
        >>> weights = sx.solve(sx.add_noise(sx.Iterative(K), 1.0), [1, 2, 3])
        >>> [round(weight, 4) for weight in weights.tolist()]
        [0.3622, 0.6811, 1.3714]
    """

    keys: Key[Array, " probes"] | None
    rtol: float | None = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)
    rank: int | None = eqx.field(static=True)
    probes: int = eqx.field(static=True)

    def __init__(
        self,
        A: MatrixLike,
        *,
        key: PRNGKeyArray | None = None,
        rtol: float | None = None,
        max_steps: int = 2000,
        rank: int | None = None,
        probes: int = 64,
    ):
        if rtol is not None and not (isinstance(rtol, numbers.Real) and 0 < rtol < 1):
            raise ValueError(
                f"`rtol` is {rtol}, but it needs a fixed number in (0, 1)."
            )
        self.parent = bare(as_covariance(A, "A"))
        self.rtol = None if rtol is None else float(rtol)
        self.max_steps = _count(max_steps, "max_steps", 1)
        self.rank = None if rank is None else _count(rank, "rank", 0)
        self.probes = _count(probes, "probes", 2)
        if key is not None and not eqx.is_array(key):
            raise TypeError(f"`key` is {key!r}, but it needs `jax.random.key(seed)`.")
        self.keys = None if key is None else jax.random.split(key, self.probes)

    def around(self, A: MatrixLike) -> "Iterative":
        """Another matrix with these settings and the same random probes."""
        return self.over(as_covariance(A, "A"))

    def over(self, parent: Operator) -> "Iterative":
        return self.replace(parent=bare(parent))

    def standard_error(self, function: Callable[["Iterative"], T]) -> T:
        """The standard error of the estimate `function(self)`, in its shape.

        The function is run on each probe alone, in one batch. It should be linear in
        what is estimated, as densities, their gradients and variances are. A result
        that involves no estimate has error zero.

        Examples:
            >>> import jax, numpy as np, schurx as sx
            >>> A = sx.Iterative(np.eye(300) + 0.01, key=jax.random.key(0), rank=0)
            >>> error = A.standard_error(sx.logdet)
            >>> bool(abs(sx.logdet(A) - np.log(4)) < 3 * error < 1)
            True
        """
        keys = probe_keys(self.keys, "A result with a standard error")

        def alone(key: Array) -> T:
            return function(self.replace(keys=key[None]))

        def error(samples: Array) -> Array:
            spread = jnp.std(converged(samples) - samples[0], axis=0, ddof=1)
            return spread / self.probes**0.5

        return jax.tree.map(error, jax.vmap(alone)(keys))

    @property
    def semidefinite(self) -> bool:
        return self.parent.semidefinite

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        return self.parent.matmul(x)

    def transpose(self) -> Operator:
        return self.over(self.parent.transpose())

    def diagonal(self) -> Vector:
        return self.parent.diagonal()

    def magnitude(self) -> Vector:
        if has_cheap_diagonal(self.parent):
            return self.parent.magnitude()
        return jnp.abs(rough_diagonal(self.parent))

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        return self.parent.block(rows, columns)

    def verify(self, need: Need, rows: Rows) -> Guard:
        """With no factorisation. The iteration also refuses any negative curvature."""

        def semidefinite() -> Array:
            if sizes.is_small(len(rows)):
                return general.block_is_semidefinite(self, rows)
            if sizes.fits_in_reserve(*self.shape) or not self._has_cheap_diagonal():
                return general.seems_semidefinite(self, rows)
            # Here a few more products would cost as much as the solve.
            some = sampled_rows(len(rows), 256)
            kept = Rows(len(some), None, some.take(rows.flags()))
            return general.block_is_semidefinite(
                self, some.within(rows.listed()).keeping(kept)
            )

        symmetric = self.parent.verify(Need.SYMMETRIC, rows)
        return symmetric * general.verdict(need, True, semidefinite)

    def submatrix(self, rows: Rows, columns: Rows) -> Operator:
        part = submatrix(self.parent, rows, columns)
        return self.over(part) if rows is columns else part

    def masked(self, mask: Rows) -> Operator:
        return self.over(masked(self.parent, mask))

    def scaled(self, scalar: Scalar) -> Operator:
        return self.over(scale(self.parent, scalar))

    def _rank(self) -> int:
        n = self.shape[0]
        arrays = filter(eqx.is_array, jax.tree.leaves(self.parent))
        affordable = max(2**25 * device_count(*arrays) // max(n, 1), 64)
        default = min(max(n // 16, 256), 1024, affordable)
        return min(default if self.rank is None else self.rank, n)

    def _stopping(self) -> Stopping:
        return Stopping.of(self.dtype, self.rtol, self.max_steps)

    def factor(self, need: Need) -> Factor:
        if self.shape[0] == 0:
            return super().factor(need)
        settings = self._rank(), self.keys, self.probes, self._stopping()
        return IterativeFactor.of(self.parent, need, *settings)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        n = self.shape[0]
        if self._rank() == n:
            # The preconditioner would be a whole Cholesky factor, and that is a root.
            return general.dense_root(self).draw(key, count)
        # Eigenvalues under the default residual are not worth resolving.
        default = Stopping.of(self.dtype, None, self.max_steps)
        least = max(default.rtol, 4 * epsilon(self.dtype) * n**0.5)
        jitter, whitener = jitter_for(self.parent, self._rank(), least)
        total = Sum(self.parent, Diagonal(jitter))
        valid = jnp.asarray(general.verified(self, Need.SYMMETRIC), self.dtype)
        settings = None, self.probes, self._stopping()
        factor = IterativeFactor(jitter, valid, total, whitener, *settings)
        return factor.coloured(factor.white(key, count))

    def _noise(self) -> Vector:
        return self.parent._noise()

    def plan(self) -> str:
        logdet = "refused without a key" if self.keys is None else "estimated"
        return (
            f"conjugate gradients to a residual of {self._stopping().rtol:g}, one "
            f"product a step, preconditioned at rank {self._rank()}; logdet {logdet}"
        )


def bare(operator: Operator) -> Operator:
    return operator.parent if isinstance(operator, Iterative) else operator


def _count(value: Any, name: str, least: int) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(
            f"`{name}` is {value}, but it needs a fixed integer ≥ {least}."
        )
    return int(value)
