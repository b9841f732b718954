"""The factor of `B + U M Uᵀ`, by elimination in `B x + U c = b`, `c − M Uᵀ x = 0`.

M is never inverted, so it may be singular or indefinite. With a diagonal B, the k rows
that lean most on the low-rank term are eliminated last, as a dense block. That is what
lets B have zeros, or entries far smaller than the rest.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._core.dense_factor import SINGULAR, CholeskyFactor, LUFactor
from ..._core.factor import (
    CONTRADICTION,
    NOT_DEFINITE,
    Columns,
    Factor,
    Need,
    Scalar,
    Vector,
    implicit_solve,
)
from ..._core.operator import Operator
from ..._core.refusal import require
from ..._core.selection import Selection
from ..._numerics import cholesky, dense, roundoff
from ..._numerics.dense import matmul
from ..._numerics.sharding import top_indices
from ..diagonal import Diagonal, DiagonalFactor

Core = Float[Array, "k k"]


class _Pivots(NamedTuple):
    rows: Selection
    schur: Factor


class WoodburyFactor(Factor):
    """Here U and M are in a basis that makes the Gram matrix `Uᵀ B⁻¹ U` diagonal."""

    base: Operator
    rest: Factor
    """Solves with B, giving zero in the pivot rows."""
    U: Columns
    core: Core
    basis: Core
    """Takes coefficients back to the caller's basis."""
    shrink: Core
    """`(I + M Uᵀ B⁻¹ U)⁻¹`, NaN if the matrix was refused."""
    log_determinant: Scalar
    pivots: _Pivots | None
    jitter: Vector | None

    @classmethod
    def of(cls, base: Operator, U: Columns, core: Core, need: Need) -> "WoodburyFactor":
        jitter, rows = None, None
        if isinstance(base, Diagonal):
            if need is Need.SEMIDEFINITE:
                jitter = _jitter(base.diagonal(), U, core)
                base = Diagonal(base.diagonal() + jitter)
            rows = _pivot_rows(base.diagonal(), U, core)
            others = ~rows.mask().keep
            level = Need.INVERTIBLE if need is Need.INVERTIBLE else Need.DEFINITE
            whole = Diagonal(jnp.where(others, base.values, 1)).factor(level)
            rest: Factor = DiagonalFactor(others * whole.values)
            logdet = whole.logdet()
        else:
            rest = base.factor(need if need is Need.INVERTIBLE else Need.DEFINITE)
            logdet = jnp.zeros((), U.dtype)

        basis, inverse_basis = _graded_basis(rest, U, core)
        U = matmul(U, basis)
        core = matmul(inverse_basis, matmul(core, inverse_basis.T))
        gram = rest.gram(U)
        capacitance = dense.add_diagonal(matmul(core, gram), jnp.ones((), U.dtype))
        shrink = jnp.linalg.inv(capacitance)
        valid = _verify_capacitance(core, gram, shrink, need)
        logdet += jnp.linalg.slogdet(capacitance)[1]

        pivots = None
        if rows is not None:
            schur = _pivot_block(
                rows.take(base.diagonal()),
                rows.take(U),
                matmul(shrink, core),
                gram,
                need,
            )
            pivots, logdet = _Pivots(rows, schur), logdet + schur.logdet()
        shrink, logdet = valid * shrink, valid * logdet
        return cls(base, rest, U, core, basis, shrink, logdet, pivots, jitter)

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.rest.diagonal_like

    def logdet(self) -> Scalar:
        # Any base but a diagonal is asked only now: it may have to estimate, or refuse.
        own = isinstance(self.base, Diagonal)
        return self.log_determinant + (0 if own else self.rest.logdet())

    def _eliminate(self, top: Columns, bottom: Array) -> tuple[Columns, Array]:
        pulled = matmul(self.core, matmul(self.U.T, self.rest.solve(top)))
        c = matmul(self.shrink, pulled + bottom)
        if self.pivots is None:
            return self.rest.solve(top - matmul(self.U, c)), c
        rows, schur = self.pivots
        picked = rows.take(self.U)
        last = schur.solve(rows.take(top) - matmul(picked, c))
        c += matmul(self.shrink, matmul(self.core, matmul(picked.T, last)))
        return self.rest.solve(top - matmul(self.U, c)) + rows.spread(last), c

    def _solve(self, rhs: Columns) -> tuple[Columns, Array]:
        x, c = self._eliminate(rhs, jnp.zeros((), rhs.dtype))
        # Refining the two-block system recovers what cancelled in `b − U c`.
        top = (rhs - matmul(self.U, c)) - self.base.matmul(x)
        dx, dc = self._eliminate(top, matmul(self.core, matmul(self.U.T, x)) - c)
        return x + dx, c + dc

    def solve(self, rhs: Columns) -> Columns:
        def product(x: Columns) -> Columns:
            coefficients = matmul(self.core, matmul(self.U.T, x))
            return self.base.matmul(x) + matmul(self.U, coefficients)

        def solve(b: Columns) -> Columns:
            return self._solve(b)[0]

        if self.base.symmetric:
            return implicit_solve(product, solve, rhs)
        return solve(rhs)

    def split(self, rhs: Columns) -> tuple[Columns, Columns]:
        """`x = A⁻¹ rhs`, and the low-rank part `M Uᵀ x` in the caller's basis."""
        x, c = self._solve(rhs)
        return x, matmul(self.basis, c)

    def posterior_core(self) -> Core:
        """`M − M Uᵀ A⁻¹ U M` in this factor's basis, without that subtraction."""
        core = matmul(self.shrink, self.core)
        if self.pivots is None:
            return dense.symmetrize(core)
        rows, schur = self.pivots
        picked, own = rows.take(self.U), rows.take(self.base.diagonal())
        gain = schur.solve(matmul(picked, core.T)).T
        left = jnp.eye(len(core), dtype=core.dtype) - matmul(gain, picked)
        joseph = matmul(left, matmul(core, left.T)) + matmul(gain * own, gain.T)
        return dense.symmetrize(joseph)

    def inverse_diagonal(self) -> Vector:
        if not self.base.symmetric:
            return super().inverse_diagonal()
        solved = self.rest.solve(self.U)
        explained = jnp.sum(matmul(solved, self.posterior_core()) * solved, axis=1)
        diagonal = self.rest.inverse_diagonal() - explained
        if self.pivots is None:
            return diagonal
        return diagonal + self.pivots.rows.spread(self.pivots.schur.inverse_diagonal())

    def verify_fit(self, rhs: Vector, solution: Vector, size: Vector) -> Scalar | float:
        if self.jitter is None:
            return 1.0
        magnitude = _magnitude(self.base.diagonal(), self.U, self.core)
        level = _JITTER * roundoff.epsilon(rhs.dtype)
        fits = roundoff.is_consistent(
            self.jitter * solution, rhs, size, magnitude, level
        )
        return require(fits, CONTRADICTION)


# In roundings of the magnitude: enough to clear the test for a definite matrix.
_JITTER = 64


def _magnitude(diagonal: Vector, U: Columns, core: Core) -> Vector:
    return jnp.abs(diagonal) + jnp.sum(U**2 * jnp.abs(dense.diagonal(core)), axis=1)


def _jitter(diagonal: Vector, U: Columns, core: Core) -> Vector:
    """Round-off's worth of variance, only where the matrix could be singular."""
    level = _JITTER * roundoff.epsilon(U.dtype)
    magnitude = _magnitude(diagonal, U, core)
    least = jnp.min(jnp.where(magnitude > 0, magnitude, jnp.inf))
    floor = level * jnp.where(magnitude > 0, magnitude, jnp.minimum(least, 1))
    removed = jnp.sum(U**2 * jnp.maximum(-dense.diagonal(core), 0), axis=1)
    jitter = jnp.where(jnp.abs(diagonal) < floor / _JITTER, floor, level * removed)
    return lax.stop_gradient(jitter)


def _pivot_rows(diagonal: Vector, U: Columns, core: Core) -> Selection:
    diagonal, U, core = lax.stop_gradient((diagonal, U, core))
    lean = jnp.log(_magnitude(diagonal, U, core)) - jnp.log(diagonal)
    # Only float32 has a linear-time top-k on the CPU.
    score = jnp.where(diagonal > 0, lean, jnp.inf).astype(jnp.float32)
    return Selection(top_indices(score, U.shape[1]), len(diagonal))


def _graded_basis(rest: Factor, U: Columns, core: Core) -> tuple[Core, Core]:
    """A frozen change of basis, and its inverse, that parts strong from weak columns.

    A Gram matrix formed afresh in this basis keeps the digits that a QR would.
    """
    gram, size = lax.stop_gradient((rest.gram(U), jnp.abs(dense.diagonal(core))))
    unused = 1 / roundoff.positive_or_one(jnp.abs(dense.diagonal(gram)))
    unit = jnp.sqrt(jnp.where(size > 0, size, unused))
    rotation = jnp.linalg.eigh(unit[:, None] * gram * unit)[1][:, ::-1]
    return unit[:, None] * rotation, rotation.T / unit


def _verify_capacitance(core: Core, gram: Core, shrink: Core, need: Need) -> Scalar:
    """A determinant would miss two negative eigenvalues, so test the inertia."""
    core, gram, shrink = lax.stop_gradient((core, gram, shrink))
    one = jnp.ones((), core.dtype)
    if need is Need.INVERTIBLE:
        terms = dense.add_diagonal(matmul(jnp.abs(core), jnp.abs(gram)), one)
        growth = jnp.sum(jnp.abs(shrink) * terms.T, axis=1)
        return require(growth < 0.25 / roundoff.epsilon(core.dtype), SINGULAR)
    root = cholesky.jittered(lambda: gram, dense.diagonal(gram))[0]
    root *= dense.diagonal(gram)[:, None] > 0
    inner = dense.add_diagonal(matmul(root.T, matmul(core, root)), one)
    magnitude = 1 + jnp.sum(jnp.abs(root) * matmul(jnp.abs(core), jnp.abs(root)), 0)
    return require(cholesky.is_definite(dense.cholesky(inner), magnitude), NOT_DEFINITE)


def _pivot_block(
    own: Vector, picked: Core, core: Core, gram: Core, need: Need
) -> Factor:
    block = dense.add_diagonal(matmul(picked, matmul(core, picked.T)), own)
    # The other rows' round-off reaches this block through the core, twice over.
    size = lax.stop_gradient(jnp.abs(core))
    terms = size + matmul(size, matmul(lax.stop_gradient(jnp.abs(gram)), size))
    block, magnitude = dense.symmetrize(block), _magnitude(own, picked, terms)
    if need is not Need.INVERTIBLE:
        return CholeskyFactor.of(block, magnitude, need)
    factor = LUFactor.of(block)
    growth = jnp.abs(lax.stop_gradient(factor.inverse_diagonal())) * magnitude
    valid = require(growth < 0.25 / roundoff.epsilon(own.dtype), SINGULAR)
    return eqx.tree_at(lambda each: each.valid, factor, valid * factor.valid)
