"""Factors of a grid's kept cells, built on the fast factor of the whole grid `M`."""

import abc
import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from ..._core import general
from ..._core.dense import Dense
from ..._core.dense_factor import CholeskyFactor
from ..._core.factor import Columns, Need, RegularisedFactor, Scalar, Vector, spoiled
from ..._core.operator import Operator
from ..._core.refusal import is_within_limit, require, unless_cancelled
from ..._core.restriction import Masked
from ..._core.rows import Rows
from ..._numerics import dense, roundoff
from ..._numerics.cg import Matmul, conjugate_gradients
from ..._numerics.refinement import norm_estimate, refined_solve
from ..._numerics.sizes import MOST_GAPS
from . import cells

_CG_STEPS = 5000

NOT_SOLVED = (
    "The solve on this grid did not reach a residual near round-off, because the "
    "matrix is too near singular. Add noise to a covariance, or pins to a precision."
)
NOT_EXACT = (
    f"With more than {MOST_GAPS} gaps, or noise that varies by cell, a grid this large "
    "has exact means and draws, but no exact variances or log-determinant. Estimate "
    "variances from `sample`, take the `marginal` of a few cells, or wrap the "
    "covariance in `Iterative` with a key."
)


class GridFactor(RegularisedFactor):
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


class _KeptFactor(RegularisedFactor):
    """`matrix` has the identity in the rows and columns that are not kept."""

    matrix: Operator
    keep: Bool[Array, " n"]
    whole: GridFactor
    singular: bool = eqx.field(static=True)
    """Whether solves are with the jitter. If not, refinement takes it out again."""

    @abc.abstractmethod
    def _approximate(self, rhs: Columns) -> Columns:
        """The solution for a right side that is zero in the gaps, before refining."""

    def _product(self, x: Columns) -> Columns:
        keep = self.keep[:, None]
        product = keep * self.matrix.matmul(keep * x)
        return product + self.jitter[:, None] * x if self.singular else product

    def solve(self, rhs: Columns) -> Columns:
        keep = self.keep[:, None]
        norm = norm_estimate(self._product, len(rhs), rhs.dtype)
        # Masking the result as well keeps cotangents, too, within the product's range.
        solution = keep * refined_solve(
            self._product, lambda b: keep * self._approximate(b), norm, keep * rhs
        )
        require(~jnp.isnan(solution), NOT_SOLVED)
        return self.valid * (solution + ~keep * rhs)

    def _by_cg(
        self, matmul: Matmul, rhs: Columns, precondition: Matmul | None
    ) -> Columns:
        # Refinement verifies the answer, and repeats this for the remaining digits.
        rtol = roundoff.arithmetic_epsilon(rhs.dtype) ** 0.55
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


class SchurFactor(_KeptFactor):
    """The whole grid's factor, corrected at g cells through a g × g block S.

    The inverse is `M⁻¹ + sign · M⁻¹ E S⁻¹ Eᵀ M⁻¹`. To drop those cells, the sign is −1
    and `S = Eᵀ M⁻¹ E`. To take w off their diagonal, it is +1 and `S = 1/w − Eᵀ M⁻¹ E`.
    If a traced mask has too many gaps, only `solve` has an answer.
    """

    gaps: Rows
    schur: CholeskyFactor
    weight: Scalar | None
    bounded: bool = eqx.field(static=True)
    """Whether the gaps are known, before tracing, to fit in their list."""

    @classmethod
    def of(
        cls,
        matrix: Operator,
        mask: Rows,
        whole: GridFactor,
        need: Need,
        weight: Scalar | None = None,
    ) -> "SchurFactor":
        gaps, keep = cells.gaps_in(mask), mask.flags()
        block = cells.block_of(gaps, whole.inverse_column(gaps.indices()))
        terms = dense.diagonal(block)
        if weight is not None:
            block, keep = dense.add_diagonal(-block, 1 / weight), jnp.ones_like(keep)
            # The subtraction loses the digits by which the readings outweigh the prior.
            terms = 256 / weight
        terms = jnp.where(gaps.flags(), terms, 1)
        schur = CholeskyFactor.of(cells.padded(gaps, block), terms, Need.DEFINITE)
        shared = keep * whole.jitter, schur.valid, matrix, keep, whole
        bounded = mask.most_gaps is not None
        return cls(*shared, need.allows_jitter, gaps, schur, weight, bounded)

    @property
    def _sign(self) -> int:
        return -1 if self.weight is None else 1

    def _overflows(self) -> Array:
        return jnp.sum(~self.keep) > len(self.gaps)

    def _exact(self) -> Scalar:
        return self.valid * require(~self._overflows(), NOT_EXACT)

    def _approximate(self, rhs: Columns) -> Columns:
        pull = self.whole.solve(rhs)

        def direct() -> Columns:
            return self.gaps.spread(self.schur.solve(self.gaps.take(pull)))

        if self.bounded:
            return pull + self._sign * self.whole.solve(direct())
        force = lax.cond(self._overflows(), lambda: self._gaps_by_cg(pull), direct)
        return pull - self.whole.solve(force)

    def logdet(self) -> Scalar:
        logdet = self.whole.logdet() + self.schur.logdet()
        if self.weight is not None:
            logdet += jnp.sum(self.gaps.flags()) * jnp.log(self.weight)
        return self._exact() * logdet

    def gap_variances(self) -> Vector:
        """The variance of each gap given all kept cells, and zero elsewhere."""
        return self._exact() * self.gaps.spread(self.schur.inverse_diagonal())

    def through_gaps(self, mixture: Callable[[Array], Callable]) -> Array:
        """`diag(A S⁻¹ Aᵀ)`, where `mixture(cells)` is the product with `A`."""
        product = mixture(self.gaps.indices())
        return self._exact() * cells.sandwich(self.gaps, product, self.schur)

    def inverse_diagonal(self) -> Vector:
        own = self.whole.inverse_diagonal()
        corrected = own + self._sign * self.through_gaps(self.whole.inverse_mixture)
        valid = unless_cancelled(jnp.where(self.keep, corrected, own), own)
        return valid * (self.keep * corrected + ~self.keep)


class IteratedFactor(_KeptFactor):
    """Conjugate gradients, for many gaps or a diagonal that varies by cell.

    The kept block is that of `M + diag(excess)`, where `M` holds `floor · I`.
    """

    excess: Vector | None
    floor: Scalar | None

    @classmethod
    def of(
        cls,
        part: Masked,
        whole: GridFactor,
        need: Need,
        excess: Vector | None,
        floor: Scalar | None,
    ) -> "IteratedFactor":
        shared = part.keep * whole.jitter, whole.valid, part, part.keep, whole
        return cls(*shared, need.allows_jitter, excess, floor)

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
        noise = roundoff.positive_or_one(self.floor + self.excess)
        weight = (self.keep / noise)[:, None]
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
        if not is_within_limit(self.matrix.shape, self.matrix.dtype):
            raise ValueError(NOT_EXACT)
        shift = self.jitter if self.singular else None
        matrix = Dense(general.densified(self.matrix), True, shift)
        return spoiled(general.dense_root(matrix, Need.DEFINITE), self.valid)

    def logdet(self) -> Scalar:
        return self.as_dense().logdet()

    def inverse_diagonal(self) -> Vector:
        return self.as_dense().inverse_diagonal()
