"""The factor of `B + U M Uᵀ`, by elimination in `B x + U c = b`, `c − M Uᵀ x = 0`.

M is never inverted, so it may be singular or indefinite. With a diagonal B, the k rows
that lean most on the low-rank term are eliminated last, as a dense block. That is what
lets B have zeros, or entries far smaller than the rest.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._numerics import cholesky, dense, effort, lapack, lu, roundoff
from .._numerics.dense import matmul
from .._numerics.effort import Effort
from .._numerics.sharding import top_indices
from .algebra import Sum
from .dense_factor import CholeskyFactor, LUFactor
from .diagonal import Diagonal, DiagonalFactor
from .factor import (
    Columns,
    Factor,
    Need,
    RegularisedFactor,
    Scalar,
    Vector,
    frozen,
    implicit_solve,
    regularise,
    spoiled,
    without_jitter,
)
from .general import factor_of
from .operator import Operator
from .refusal import SINGULAR, guard_of, passes, require, unless_cancelled
from .rows import Rows

Core = Float[Array, "k k"]


class _Pivots(NamedTuple):
    rows: Rows
    schur: Factor


class WoodburyFactor(RegularisedFactor):
    """Here U and M are in a basis that makes the Gram matrix `Uᵀ B⁻¹ U` diagonal."""

    base: Operator
    rest: Factor
    """Solves with B, giving zero in the pivot rows."""
    U: Columns
    core: Core
    basis: Core
    """Takes coefficients back to the caller's basis."""
    shrink: Core
    """`(I + M Uᵀ B⁻¹ U)⁻¹`."""
    log_determinant: Scalar
    pivots: _Pivots | None

    @classmethod
    def of(cls, base: Operator, U: Columns, core: Core, need: Need) -> "WoodburyFactor":
        """A singular sum or structured B is left to a careful attempt."""
        strict = Need.INVERTIBLE if need is Need.INVERTIBLE else Need.DEFINITE
        if isinstance(base, Diagonal):
            jitter = jnp.zeros(len(U), U.dtype)
            if need.allows_jitter and effort.reached(Effort.CAREFUL):
                jitter = _least_jitter(base.diagonal(), U, core)
            return cls._over_diagonal(base.diagonal() + jitter, U, core, strict, jitter)
        general = need is Need.INVERTIBLE and not base.semidefinite
        careful = effort.reached(Effort.CAREFUL) and not general
        rest = factor_of(base, Need.CORRECTABLE if careful else strict)
        added = rest.added_jitter()
        jitter = jnp.zeros(len(U), U.dtype) if added is None else added
        if need.allows_jitter:
            base = Sum(base, Diagonal(jitter))
        factor = cls.over(base, rest, None, U, core, strict, jitter)
        return without_jitter(factor) if careful and not need.allows_jitter else factor  # type: ignore[return-value]

    @classmethod
    def _over_diagonal(
        cls, values: Vector, U: Columns, core: Core, need: Need, jitter: Vector
    ) -> "WoodburyFactor":
        rows = _pivot_rows(values, U, core)
        last = rows.mask().flags()
        whole = Diagonal(jnp.where(last, 1, values)).factor(need)
        rest = DiagonalFactor(jitter, whole.valid, jnp.where(last, jnp.inf, values))
        factor = cls.over(Diagonal(values), rest, rows, U, core, need, jitter)
        logdet = factor.log_determinant + whole.logdet()
        return dataclasses.replace(factor, log_determinant=logdet)

    @classmethod
    def over(
        cls,
        base: Operator,
        rest: Factor,
        rows: Rows | None,
        U: Columns,
        core: Core,
        need: Need,
        jitter: Vector | None = None,
    ) -> "WoodburyFactor":
        """From a factor `rest` of the base, less any pivot `rows`."""
        jitter = jnp.zeros(len(U), U.dtype) if jitter is None else jitter
        basis, inverse_basis = _graded_basis(rest, U, core)
        U = matmul(U, basis)
        core = matmul(inverse_basis, matmul(core, inverse_basis.T))
        gram = rest.gram(U)
        capacitance = dense.add_diagonal(matmul(core, gram), 1)
        parts = lu.factorise(capacitance)
        shrink, logdet = lu.inverse(capacitance, parts), lu.logdet(capacitance, parts)
        valid = _verify_capacitance(core, gram, shrink, need)
        pivots = None
        if rows is not None:
            own, left = rows.take(base.diagonal()) + ~rows.flags(), matmul(shrink, core)
            schur = _pivot_block(own, rows.take(U), left, gram, need)
            pivots, logdet = _Pivots(rows, schur), logdet + schur.logdet()
        valid = (valid * guard_of(logdet)).astype(U.dtype)
        return cls(jitter, valid, base, rest, U, core, basis, shrink, logdet, pivots)

    def logdet(self) -> Scalar:
        # Any base but a diagonal is asked only now: it may have to estimate, or refuse.
        own = 0 if self.pivots is not None else self.rest.logdet()
        return self.valid * (self.log_determinant + own)

    def _pull(self, x: Columns) -> Array:
        """`Uᵀ x`, in the order that reads U as it is stored."""
        return matmul(x.T, self.U).T

    def _eliminate(self, top: Columns, bottom: Array) -> tuple[Columns, Array]:
        pulled = matmul(self.core, self._pull(self.rest.solve(top)))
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
        dx, dc = self._eliminate(top, matmul(self.core, self._pull(x)) - c)
        return self.valid * (x + dx), self.valid * (c + dc)

    def solve(self, rhs: Columns) -> Columns:
        def product(x: Columns) -> Columns:
            coefficients = matmul(self.core, self._pull(x))
            return self.base.matmul(x) + matmul(self.U, coefficients)

        def solve(b: Columns) -> Columns:
            return self._solve(b)[0]

        if isinstance(self.base, Diagonal) or self.base.semidefinite:
            return implicit_solve(product, solve, rhs)
        return solve(rhs)

    def split(self, rhs: Columns) -> tuple[Columns, Columns]:
        """`x = A⁻¹ rhs`, and the low-rank part `M Uᵀ x` in the caller's basis."""
        x, c = self._solve(rhs)
        return x, matmul(self.basis, c)

    def posterior_core(self) -> Core:
        """`M − M Uᵀ A⁻¹ U M` in this factor's basis, without that subtraction."""
        core = self.valid * matmul(self.shrink, self.core)
        if self.pivots is None:
            return dense.symmetrize(core)
        return self._after_pivots(core, self.pivots.rows.take(self.U))

    def graded_posterior(self) -> tuple[Core, Core]:
        """The same as `(basis, core)`, where rounding the core loses no direction.

        Each direction that only the pivot rows fix becomes an axis.
        """
        assert self.pivots is not None
        core = self.valid * matmul(self.shrink, self.core)
        picked, own = map(self.pivots.rows.take, (self.U, self.base.diagonal()))
        unit = jnp.sqrt(roundoff.units_of(jnp.abs(dense.diagonal(frozen(core)))))
        spread, length, (rotation, _, _) = _by_strength(picked * unit, own)
        basis, back = unit[:, None] * rotation, rotation.T / unit
        core = self._after_pivots(
            matmul(back, matmul(core, back.T)), matmul(picked, basis)
        )
        valid = unless_cancelled(jnp.where(spread > 0, spread, length), length)
        return matmul(self.basis, basis), valid * core

    def _after_pivots(self, core: Core, picked: Core) -> Core:
        """Joseph's form of the update by the pivot rows."""
        assert self.pivots is not None
        rows, schur = self.pivots
        gain = schur.solve(matmul(picked, core.T)).T
        left = jnp.eye(len(core), dtype=core.dtype) - matmul(gain, picked)
        noise = matmul(gain * rows.take(self.base.diagonal()), gain.T)
        return dense.symmetrize(matmul(left, matmul(core, left.T)) + noise)

    def inverse_diagonal(self) -> Vector:
        if not self.base.symmetric:
            return super().inverse_diagonal()
        solved = self.rest.solve(self.U)
        explained = jnp.sum(matmul(solved, self.posterior_core()) * solved, axis=1)
        own = self.rest.inverse_diagonal()
        diagonal = own - explained
        if self.pivots is None:
            return unless_cancelled(jnp.abs(diagonal), own) * diagonal
        return diagonal + self.pivots.rows.spread(self.pivots.schur.inverse_diagonal())


def _magnitude(diagonal: Vector, U: Columns, core: Core) -> Vector:
    return jnp.abs(diagonal) + jnp.sum(U**2 * jnp.abs(dense.diagonal(core)), axis=1)


def _least_jitter(diagonal: Vector, U: Columns, core: Core) -> Vector:
    """Only a zero on the diagonal, or a negative weight, can make the sum singular."""
    diagonal, U, core = lax.stop_gradient((diagonal, U, core))
    magnitude = roundoff.units_of(_magnitude(diagonal, U, core))
    # Gershgorin's bound on how negative each weight can be.
    own = dense.diagonal(core)
    worst = jnp.maximum(jnp.sum(jnp.abs(core), axis=1) - jnp.abs(own) - own, 0)
    removed = jnp.sum(U**2 * worst, axis=1)
    unit = jnp.where(diagonal > 0, removed, magnitude)

    def attempt(level: Scalar) -> tuple[None, Array]:
        jitter = level * unit
        parts = diagonal + jitter, U, core, Need.DEFINITE, jitter
        return None, passes(lambda: WoodburyFactor._over_diagonal(*parts).logdet())

    return regularise(Need.SEMIDEFINITE, attempt, U.dtype, 8)[1] * unit


def _pivot_rows(diagonal: Vector, U: Columns, core: Core) -> Rows:
    diagonal, U, core = lax.stop_gradient((diagonal, U, core))
    lean = jnp.log(_magnitude(diagonal, U, core)) - jnp.log(diagonal)
    # Only float32 has a linear-time top-k on the CPU.
    score = jnp.where(diagonal > 0, lean, jnp.inf).astype(jnp.float32)
    rows = Rows(len(diagonal), top_indices(score, U.shape[1]))
    # A row that repeats another would make their block singular, and needs no pivot.
    picked = rows.take(U) * jnp.sqrt(jnp.abs(dense.diagonal(core)))
    own = rows.take(diagonal)
    _, _, (_, triangle, order) = _by_strength(picked, own)
    least = roundoff.epsilon(U.dtype) ** 0.25 * jnp.linalg.norm(triangle, axis=0)
    keep = (jnp.abs(dense.diagonal(triangle)) >= least) | ~(own[order] > 0)
    return Rows(rows.size, rows.indices()[order], keep)


def _by_strength(picked: Core, own: Vector) -> tuple[Vector, Vector, tuple]:
    """Each row's deviation and length, and the QR of the rows in units of the first."""
    picked, own = lax.stop_gradient((picked, own))
    spread, length = jnp.sqrt(jnp.abs(own)), jnp.linalg.norm(picked, axis=1)
    unit = roundoff.positive_or_one(spread + roundoff.epsilon(own.dtype) * length)
    return spread, length, lapack.pivoted_qr(picked.T / unit)


def _graded_basis(rest: Factor, U: Columns, core: Core) -> tuple[Core, Core]:
    """A frozen change of basis, and its inverse, that parts strong from weak columns.

    A Gram matrix formed afresh in this basis keeps the digits that a QR would.
    """
    gram, size = lax.stop_gradient((rest.gram(U), jnp.abs(dense.diagonal(core))))
    unused = 1 / roundoff.positive_or_one(jnp.abs(dense.diagonal(gram)))
    unit = jnp.sqrt(jnp.where(size > 0, size, unused))
    rotation = lapack.eigh(unit[:, None] * gram * unit)[1][:, ::-1]
    return unit[:, None] * rotation, rotation.T / unit


def _verify_capacitance(core: Core, gram: Core, shrink: Core, need: Need) -> Scalar:
    """A determinant would miss two negative eigenvalues, so test the inertia."""
    core, gram, shrink = lax.stop_gradient((core, gram, shrink))
    dtype, least = core.dtype, roundoff.least_eigenvalue(core.dtype, len(core))
    terms = dense.add_diagonal(matmul(jnp.abs(core), jnp.abs(gram)), 1)
    # As in a QR factorisation, the error grows as the root of the condition number.
    valid = unless_cancelled(jnp.ones((), dtype), jnp.sqrt(jnp.max(terms)))
    if need is Need.INVERTIBLE:
        growth = jnp.sum(jnp.abs(shrink) * terms.T, axis=1)
        return valid * require(growth * least < 1, SINGULAR)
    size = dense.diagonal(gram)
    with effort.without_doubts():
        root = CholeskyFactor.of(gram, size, Need.SEMIDEFINITE).frozen
    root *= size[:, None] > 0
    inner = dense.add_diagonal(matmul(root.T, matmul(core, root)), 1)
    magnitude = 1 + jnp.sum(jnp.abs(root) * matmul(jnp.abs(core), jnp.abs(root)), 0)
    definite = cholesky.is_definite(dense.cholesky(inner), magnitude, least)
    return valid * require(definite, SINGULAR)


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
    least = roundoff.least_eigenvalue(own.dtype, len(own))
    return spoiled(factor, require(growth * least < 1, SINGULAR))
