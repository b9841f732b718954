"""Factors of a grid's kept cells, built on the fast factor of the whole grid `M`."""

import abc
import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from ..._core.dense_factor import CholeskyFactor, symmetric_factor
from ..._core.factor import (
    NOT_DEFINITE,
    Columns,
    Factor,
    Need,
    Scalar,
    Vector,
)
from ..._core.operator import Operator
from ..._core.refusal import DENSE_LIMIT_BYTES, require
from ..._core.selection import Mask
from ..._numerics import dense, roundoff
from ..._numerics.cg import Matmul, conjugate_gradients
from ..._numerics.refinement import norm_estimate, refined_solve
from ..jittered import GuardedFactor, JitteredFactor

MOST_GAPS = 4096
# Gaps are worked on together while their fields stay within a core's cache or so.
_BATCH_ENTRIES = 2**19
_CG_STEPS = 5000

NOT_SOLVED = (
    "The solve on this grid did not reach a residual near round-off: the matrix is "
    "too near singular, or it is indefinite. Add noise, or use float64."
)
WHOLE_SINGULAR = (
    "Gaps and pins are eliminated through the complete grid, which is singular or "
    "indefinite. Add noise to a covariance. Give a precision as `Sparse`, or add a "
    "small multiple of the identity."
)
NOT_EXACT = (
    f"With more than {MOST_GAPS} gaps, or noise that varies by cell, a grid this large "
    "has exact means and draws, but no exact variances or log-determinant. Estimate "
    "variances from `sample`, take the `marginal` of a few cells, or wrap the "
    "covariance in `Iterative` with a key."
)


def headroom(for_gaps: bool) -> int:
    """The jitter of a singular grid, in roundings of its norm.

    Eliminating gaps needs more room above round-off than a plain solve does.
    """
    return 1024 if for_gaps else 16


class GridFactor(JitteredFactor):
    """The factor of a complete grid `M`."""

    def inverse_column(self, cells: Int[Array, " g"]) -> Callable[[Array], Array]:
        """The function from one cell to `M⁻¹[cells, cell]`."""
        unit = functools.partial(
            jax.nn.one_hot, num_classes=len(self.jitter), dtype=self.jitter.dtype
        )
        return lambda cell: self.solve(unit(cell)[:, None])[cells, 0]

    def inverse_mixture(self, cells: Int[Array, " g"]) -> Callable[[Array], Vector]:
        """The function from weights to `M⁻¹[:, cells] weights`."""
        blank = jnp.zeros_like(self.jitter)
        return lambda weights: self.solve(blank.at[cells].add(weights)[:, None])[:, 0]


def _in_batches(
    work: Callable[[Array], Array], items: Array, count: Array, n: int
) -> tuple[Callable[[tuple], Array], tuple]:
    """Batches of `items`, and `work` on one, which is zero past the first `count`."""
    width = min(max(_BATCH_ENTRIES // n, 1), len(items))
    padding = [(0, -len(items) % width)] + [(0, 0)] * (items.ndim - 1)
    batches = jnp.pad(items, padding).reshape(-1, width, *items.shape[1:])
    blank = jax.eval_shape(work, batches[0])

    @jax.checkpoint
    def run(inputs: tuple) -> Array:
        start, batch = inputs
        return lax.cond(start < count, work, lambda _: jnp.zeros_like(blank), batch)

    return run, (width * jnp.arange(len(batches)), batches)


class _KeptFactor(Factor):
    """`matrix` has the identity in the rows and columns that are not kept."""

    matrix: Operator
    keep: Bool[Array, " n"]
    whole: GridFactor

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.whole.diagonal_like

    @abc.abstractmethod
    def _approximate(self, rhs: Columns) -> Columns:
        """The solution for a right side that is zero in the gaps, before refining."""

    def _product(self, x: Columns) -> Columns:
        keep = self.keep[:, None]
        return keep * (self.matrix.matmul(keep * x) + self.whole.jitter[:, None] * x)

    def solve(self, rhs: Columns) -> Columns:
        keep = self.keep[:, None]
        norm = roundoff.positive_or_one(
            norm_estimate(self._product, len(rhs), rhs.dtype)
        )
        # Derivatives solve with sides that are not zero in the gaps, hence the fill.
        solution = refined_solve(
            lambda x: self._product(x) + ~keep * norm * x,
            lambda b: keep * self._approximate(keep * b) + ~keep * b / norm,
            norm,
            keep * rhs,
        )
        require(~jnp.isnan(solution), NOT_SOLVED)
        return solution + ~keep * rhs

    def _by_cg(
        self, matmul: Matmul, rhs: Columns, precondition: Matmul | None
    ) -> Columns:
        # Refinement verifies the answer, and repeats this for the remaining digits.
        rtol = roundoff.epsilon(rhs.dtype) ** 0.55
        solution, converged = conjugate_gradients(
            matmul,
            rhs,
            precondition=precondition,
            rtol=rtol,
            max_steps=_CG_STEPS,
            stalled_rtol=0.1,
        )
        return jnp.where(converged, solution, jnp.nan)

    def _gaps_by_cg(self, pull: Columns) -> Columns:
        gaps = ~self.keep[:, None]
        return self._by_cg(lambda x: gaps * self.whole.solve(x), gaps * pull, None)

    def verify_fit(self, rhs: Vector, solution: Vector, size: Vector) -> Scalar:
        return self.whole.verify_fit(rhs, self.keep * solution, size)

    def definite(self) -> Factor:
        return GuardedFactor(self, require(self.whole.jitter == 0, NOT_DEFINITE))


class SchurFactor(_KeptFactor):
    """With `E` the gaps' columns of the identity and `S = Eᵀ M⁻¹ E`, the kept block has
    inverse `M⁻¹ − M⁻¹ E S⁻¹ Eᵀ M⁻¹` and determinant `det M det S`.

    `cells` lists the gaps, padded to a fixed length. A traced mask may have more gaps
    than that. Then `count` is zero, and only `solve` has an answer.
    """

    cells: Int[Array, " g"]
    count: Int[Array, ""]
    schur: CholeskyFactor
    bounded: bool = eqx.field(static=True)

    @classmethod
    def of(cls, matrix: Operator, mask: Mask, whole: GridFactor) -> "SchurFactor":
        # XLA would spend many seconds searching a large constant mask while compiling.
        keep, bounded = lax.optimization_barrier(mask.keep), mask.most_gaps is not None
        room = MOST_GAPS if mask.most_gaps is None else max(mask.most_gaps, 1)
        cells, count = jnp.flatnonzero(~keep, size=room), jnp.sum(~keep)
        count = jnp.where(count <= room, count, 0)
        columns = jax.vmap(whole.inverse_column(cells))
        block = lax.map(*_in_batches(columns, cells, count, len(keep)))
        block, used = block.reshape(-1, room)[:room], jnp.arange(room) < count
        block = jnp.where(used[:, None] & used, block, jnp.eye(room, dtype=block.dtype))
        block = dense.symmetrize(block)
        schur = CholeskyFactor.of(block, dense.diagonal(block), Need.DEFINITE)
        return cls(matrix, keep, whole, cells, count, schur, bounded)

    @property
    def _overflows(self) -> Bool[Array, ""]:
        return jnp.sum(~self.keep) > self.count

    @property
    def _used(self) -> Bool[Array, " g"]:
        return jnp.arange(len(self.cells)) < self.count

    def _exact(self) -> Scalar:
        return require(~self._overflows, NOT_EXACT)

    def _approximate(self, rhs: Columns) -> Columns:
        def direct(pull: Columns) -> Columns:
            force = self.schur.solve(self._used[:, None] * pull[self.cells])
            return jnp.zeros_like(pull).at[self.cells].add(force)

        pull = self.whole.solve(rhs)
        if self.bounded:
            return pull - self.whole.solve(direct(pull))
        force = lax.cond(
            self._overflows, lambda: self._gaps_by_cg(pull), lambda: direct(pull)
        )
        return pull - self.whole.solve(force)

    def logdet(self) -> Scalar:
        return self._exact() * (self.whole.logdet() + self.schur.logdet())

    def gap_variances(self) -> Vector:
        """The variance of each gap given all kept cells, and zero elsewhere."""
        variances = self._used * self.schur.inverse_diagonal()
        return self._exact() * jnp.zeros_like(self.whole.jitter).at[self.cells].add(
            variances
        )

    def through_gaps(self, mixture: Callable[[Array], Array]) -> Array:
        """`diag(A S⁻¹ Aᵀ)`, given the product with `A`."""
        weights = self.schur.whiten(
            jnp.diag(self._used.astype(self.diagonal_like.dtype))
        )

        def squares(batch: Array) -> Array:
            return jnp.sum(jax.vmap(mixture)(batch) ** 2, axis=0)

        run, batches = _in_batches(squares, weights, self.count, len(self.keep))
        zero = jnp.zeros_like(jax.eval_shape(mixture, weights[0]))
        total, _ = lax.scan(lambda sum_, x: (sum_ + run(x), None), zero, batches)
        return self._exact() * total

    def inverse_diagonal(self) -> Vector:
        lost = self.through_gaps(self.whole.inverse_mixture(self.cells))
        return self.keep * (self.whole.inverse_diagonal() - lost) + ~self.keep


class IteratedFactor(_KeptFactor):
    """Conjugate gradients, for many gaps or a diagonal that varies by cell.

    The kept block is that of `M + diag(excess)`, where `M` holds `floor · I`.
    """

    excess: Vector | None
    floor: Scalar | None

    def _approximate(self, rhs: Columns) -> Columns:
        if self.excess is None or self.floor is None:
            pull = self.whole.solve(rhs)
            return pull - self.whole.solve(self._gaps_by_cg(pull))
        positive = jnp.all(~self.keep | (self.excess >= 0)) & (self.floor > 0)
        return lax.cond(
            positive, lambda: self._on_the_excess(rhs), lambda: self._directly(rhs)
        )

    def _on_the_excess(self, rhs: Columns) -> Columns:
        """Woodbury's identity, with a gap as infinite noise.

        The system is as well conditioned as the posterior precision, however low the
        noise; iterating on the covariance itself would slow down as the noise falls.
        """
        assert self.excess is not None and self.floor is not None
        weight = (self.keep / roundoff.positive_or_one(self.floor + self.excess))[
            :, None
        ]
        share = jnp.where(self.keep[:, None], weight * self.excess[:, None], 1) ** 0.5
        pull = self.whole.solve(rhs)
        force = self._by_cg(
            lambda x: weight * x + share * self.whole.solve(share * x),
            share * pull,
            None,
        )
        return pull - self.whole.solve(share * force)

    def _directly(self, rhs: Columns) -> Columns:
        """For a diagonal with zeros, as readings add to a precision."""
        keep = self.keep[:, None]
        return self._by_cg(self._product, rhs, lambda r: keep * self.whole.solve(r))

    def as_dense(self) -> CholeskyFactor:
        """The fallback for what iteration cannot give exactly."""
        like = self.diagonal_like
        if like.size**2 * like.dtype.itemsize > DENSE_LIMIT_BYTES:
            raise ValueError(NOT_EXACT)
        matrix = dense.add_diagonal(
            self.matrix.as_matrix(), self.keep * self.whole.jitter
        )
        return symmetric_factor(matrix, self.matrix.magnitude(), Need.DEFINITE)

    def logdet(self) -> Scalar:
        return self.as_dense().logdet()

    def inverse_diagonal(self) -> Vector:
        return self.as_dense().inverse_diagonal()
