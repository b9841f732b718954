"""A low-rank plus diagonal approximation, from a few columns of a matrix."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._numerics import dense, lapack
from ..._numerics.roundoff import epsilon, positive_or_one
from ..._numerics.sharding import device_count, pad_rows

ColumnsAt = Callable[[Int[Array, " b"]], Float[Array, "n b"]]
Sample = tuple[Int[Array, " s"], Float[Array, " s"]]

_PIVOTS_AT_ONCE = 64


def pivoted_cholesky(
    columns: ColumnsAt, diagonal: Float[Array, " n"], rank: int
) -> tuple[Float[Array, "n rank"], Float[Array, " n"]]:
    """`L` with `L Lᵀ ≈ A`, and `diag(A - L Lᵀ)`, for `A` with entries of at most 1.

    Pivots are drawn in proportion to the variance still unexplained, a block at a
    time, so that the work is matrix products. The seed is fixed: it decides how
    fast an iteration converges, not what it converges to.
    """
    n, dtype = len(diagonal), diagonal.dtype
    rounds = -(-rank // _PIVOTS_AT_ONCE)
    size = -(-rank // rounds)
    padded = n + -n % (size * device_count(diagonal))
    # Overstating a pivot by its round-off keeps L Lᵀ below A where A is singular.
    nugget = 4 * max(size * jnp.finfo(dtype).eps, size**0.5 * epsilon(dtype))

    def add_block(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        L, residual = state
        key = jax.random.fold_in(jax.random.key(0), i)
        score = residual / jax.random.exponential(key, (n,), dtype)
        # One pivot from each residue class of the rows: distinct, and no global sort.
        classes = pad_rows(score, padded, -1).reshape(-1, size)
        pivots = jnp.argmax(classes, axis=0) * size + jnp.arange(size)
        block = columns(pivots) - dense.matmul(L, L[pivots].T)
        values, vectors = lapack.eigh(dense.symmetrize(block[pivots]))
        weights = jnp.where(values > nugget, lax.rsqrt(values + nugget), 0)
        block = dense.matmul(block, vectors * weights)
        L = lax.dynamic_update_slice_in_dim(L, block, i * size, axis=1)
        return L, jnp.maximum(residual - jnp.sum(block**2, axis=1), 0)

    start = jnp.zeros((n, rounds * size), dtype), jnp.maximum(diagonal, 0)
    return lax.fori_loop(0, rounds, add_block, start)


class Whitener(eqx.Module):
    """`C = (I + U (roots - 1) Uᵀ)⁻¹ / scale`, with `C A Cᵀ` near the identity.

    `U = W mix` has orthonormal columns, or zero ones.
    `Cᵀ C` preconditions a solve, and unlike Woodbury's formula it stays positive
    definite under round-off.
    """

    units: Float[Array, " n"]  # the root of A's diagonal
    scale: Float[Array, " n"]
    W: Float[Array, "n rank"]
    mix: Float[Array, "rank rank"]
    roots: Float[Array, " rank"]
    unexplained: Float[Array, ""]  # the mean share of a variance that W misses
    round_off: Float[Array, ""]  # smaller eigenvalues of C A Cᵀ may really be zero

    def whiten(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """`C x`."""
        return self._inverse_root(x / self.scale[:, None])

    def whiten_transposed(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """`Cᵀ x`."""
        return self._inverse_root(x) / self.scale[:, None]

    def colour(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """`C⁻¹ x`."""
        return self._update(x, self.roots - 1) * self.scale[:, None]

    def precondition(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """`Cᵀ C x`, which is near `A⁻¹ x`."""
        return self.whiten_transposed(self.whiten(x))

    def logdet(self) -> Float[Array, ""]:
        """`log det A - log det (C A Cᵀ)`."""
        return 2 * (jnp.sum(jnp.log(self.scale)) + jnp.sum(jnp.log(self.roots)))

    def refined(self) -> "Whitener":
        """This with `U` orthonormal to round-off, as `colour` and `logdet` assume."""
        U = dense.matmul(self.W, self.mix)
        unused = jnp.diag(~jnp.any(self.mix != 0, axis=0))
        # Gram-Schmidt from the strongest column down, which disturbs those least.
        lower = dense.cholesky(dense.matmul(U.T, U) + unused)
        identity = jnp.eye(len(lower), dtype=lower.dtype)
        mix = dense.solve_lower(lower, identity).T
        return dataclasses.replace(self, W=U, mix=mix)

    def _inverse_root(self, x: Array) -> Array:
        return self._update(x, 1 / self.roots - 1)

    def _update(self, x: Array, gains: Array) -> Array:
        loads = dense.matmul(dense.matmul(x.T, self.W), self.mix) * gains
        return x + dense.matmul(self.W, dense.matmul(self.mix, loads.T))


def build_whitener(
    columns: ColumnsAt,
    diagonal: Float[Array, " n"],
    noise: Float[Array, " n"],
    rank: int,
    sample: Sample | None = None,
) -> Whitener:
    """The whitener of `A = K + diag(noise)`, given `K`'s columns and diagonal.

    It takes `rank` columns of `K`, O(n rank²) time and O(n rank) memory. If
    `diagonal` is only a guess, `sample` holds some rows and their true entries.
    """
    n, eps = len(diagonal), jnp.finfo(diagonal.dtype).eps
    # Work on correlations, so that no choice below depends on a variable's units.
    total = positive_or_one(jnp.abs(diagonal + noise))
    sd = jnp.sqrt(total)
    L, residual = jnp.zeros((n, 0), sd.dtype), diagonal / total
    if rank > 0:
        L, residual = pivoted_cholesky(
            lambda idx: columns(idx) / sd[:, None] / sd[idx], residual, rank
        )

    if sample is not None:
        rows, entries = sample
        residual = jnp.maximum(entries / total[rows] - jnp.sum(L[rows] ** 2, axis=1), 0)

    # Spreading the residual evenly takes fewer steps than leaving it on its own rows.
    unexplained = jnp.mean(residual)
    rest = noise / total + unexplained
    # Wᵀ W has to resolve eigenvalues near 1 beside its largest.
    rest = jnp.maximum(rest, 16 * eps * jnp.maximum(jnp.sum(L**2), 1))
    W = L * lax.rsqrt(rest)[:, None]
    values, vectors = lapack.eigh(dense.matmul(W.T, W)) if rank else (W[0], W[:0])
    values, vectors = values[::-1], vectors[:, ::-1]
    resolved = values > 4 * eps * jnp.max(values, initial=1)
    return Whitener(
        units=sd,
        scale=sd * jnp.sqrt(rest),
        W=W,
        mix=vectors * jnp.where(resolved, lax.rsqrt(values), 0),
        roots=jnp.sqrt(1 + jnp.where(resolved, values, 0)),
        unexplained=unexplained,
        round_off=4 * eps / jnp.min(rest, initial=1),
    )
