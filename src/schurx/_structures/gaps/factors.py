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
from .cells import MOST_GAPS, Gaps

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


def verified_solve(matmul: Matmul, approximate: Matmul, rhs: Columns) -> Columns:
    """Refine an approximate inverse to round-off, or refuse."""
    norm = norm_estimate(matmul, len(rhs), rhs.dtype)
    solution = refined_solve(matmul, approximate, norm, rhs)
    require(~jnp.isnan(solution), NOT_SOLVED)
    return solution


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
        # Masking the result as well keeps cotangents, too, within the product's range.
        solution = keep * verified_solve(
            self._product, lambda b: keep * self._approximate(b), keep * rhs
        )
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
    """Eliminates the gaps through `S = Eᵀ M⁻¹ E`.

    The kept block has the inverse `M⁻¹ − M⁻¹ E S⁻¹ Eᵀ M⁻¹` and the determinant
    `det M det S`. If a traced mask has too many gaps, only `solve` has an answer.
    """

    gaps: Gaps
    schur: CholeskyFactor
    bounded: bool = eqx.field(static=True)

    @classmethod
    def of(cls, matrix: Operator, mask: Mask, whole: GridFactor) -> "SchurFactor":
        gaps = Gaps.of(mask)
        block = gaps.padded(gaps.block(whole.inverse_column(gaps.cells.indices())))
        schur = CholeskyFactor.of(block, dense.diagonal(block), Need.DEFINITE)
        return cls(matrix, mask.keep, whole, gaps, schur, mask.most_gaps is not None)

    def _exact(self) -> Scalar:
        return require(~self.gaps.overflows, NOT_EXACT)

    def _approximate(self, rhs: Columns) -> Columns:
        pull = self.whole.solve(rhs)

        def direct() -> Columns:
            return self.gaps.spread(self.schur.solve(self.gaps.take(pull)))

        if self.bounded:
            return pull - self.whole.solve(direct())
        force = lax.cond(self.gaps.overflows, lambda: self._gaps_by_cg(pull), direct)
        return pull - self.whole.solve(force)

    def logdet(self) -> Scalar:
        return self._exact() * (self.whole.logdet() + self.schur.logdet())

    def gap_variances(self) -> Vector:
        """The variance of each gap given all kept cells, and zero elsewhere."""
        return self._exact() * self.gaps.spread(self.schur.inverse_diagonal())

    def through_gaps(self, mixture: Callable[[Array], Callable]) -> Array:
        """`diag(A S⁻¹ Aᵀ)`, where `mixture(cells)` is the product with `A`."""
        product = mixture(self.gaps.cells.indices())
        return self._exact() * self.gaps.sandwich(product, self.schur)

    def inverse_diagonal(self) -> Vector:
        lost = self.through_gaps(self.whole.inverse_mixture)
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
