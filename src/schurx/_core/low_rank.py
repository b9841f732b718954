"""The operator `base + U diag(d) Uᵀ`."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float, PRNGKeyArray

from .._numerics import cholesky, dense, effort, sizes
from .._numerics.batching import proven_or
from .._numerics.dense import matmul
from .._numerics.polar import symmetric_root
from .._numerics.repair import repaired
from .._numerics.roundoff import (
    asymmetry_leeway,
    leeway,
    safe_sqrt,
    units_of,
)
from .._numerics.white import split, white_noise
from . import general, rules
from .algebra import add, scale
from .capacitance_factor import CapacitanceFactor
from .checked import checked
from .dense import Dense, is_dense
from .dense_factor import CholeskyFactor
from .diagonal import Diagonal
from .factor import Columns, Factor, Need, Scalar, Vector
from .general import factor_of, holds, verdict
from .inputs import (
    MatrixLike,
    VectorLike,
    as_array,
    as_square,
    common_dtype,
    expect_shape,
    is_operator,
    real_array,
)
from .operator import Operator, for_each_member
from .products import congruence, junk_penalty
from .refusal import Guard, guard_of, is_traced, passes, require
from .restriction import masked, principal
from .rows import Rows
from .woodbury import Core, WoodburyFactor
from .zero import Zero, with_values

ASYMMETRIC_CORE = "The `d` of a `LowRankUpdate` is not symmetric, or it holds NaN."
NOT_POSITIVE = (
    "A `LowRankUpdate` is declared `positive`, but `d` has a negative weight."
)


class LowRankUpdate(Operator):
    """`base + U diag(d) Uᵀ`, never formed.

    Solves, log-determinants, draws and conditioning cost O(nk²) over a diagonal base,
    which may hold zeros. Any other structured base must be semidefinite.

    Args:
        base: An n × n matrix of any kind, another `LowRankUpdate` included, or a
            scalar for that multiple of the identity. With 0, `root` has k columns.
        U: An `(n, k)` array.
        d: k weights of either sign, a scalar, or a symmetric `(k, k)` array in place
            of `diag(d)`. The default is ones.
        positive: Declares the low-rank term positive semidefinite, which makes draws
            cheaper. They are refused if it is not.

    Examples:
        >>> import lineax as lx, numpy as np, schurx as sx
        >>> base = lx.DiagonalLinearOperator(np.array([0.0, 1.0]))
        >>> sx.solve(sx.LowRankUpdate(base, [[1], [1]]), [2, 3]).round(6).tolist()
        [1.0, 1.0]
    """

    base: Operator
    U: Columns
    d: Float[Array, " k"] | Core
    full_core: bool = eqx.field(static=True)
    positive: bool = eqx.field(static=True)
    _plain = True

    def __init__(
        self,
        base: MatrixLike,
        U: MatrixLike,
        d: VectorLike | None = None,
        *,
        positive: bool = False,
    ):
        dtype = common_dtype(base, U, d)
        columns = as_array(U, "U", dtype)
        self.U = columns[:, None] if columns.ndim == 1 else columns
        expect_shape(self.U.shape, (None, None), "U")
        self.base = _as_base(base, dtype, len(self.U))
        expect_shape(self.U.shape, (self.base.shape[0], None), "U")
        rank = self.U.shape[1]
        weights = as_array(np.ones(rank, dtype) if d is None else d, "d", dtype)
        self.d = jnp.full(rank, weights) if weights.ndim == 0 else weights
        self.full_core, self.positive = self.d.ndim == 2, positive or d is None
        expect_shape(self.d.shape, (rank,) * (1 + self.full_core), "d")

    @property
    def shape(self) -> tuple[int, int]:
        return self.base.shape

    @property
    def dtype(self) -> np.dtype:
        return self.U.dtype

    @property
    def rank(self) -> int:
        return self.U.shape[-1]

    @property
    def symmetric(self) -> bool:
        return self.base.symmetric

    @property
    def semidefinite(self) -> bool:
        return self.positive and self.base.semidefinite

    @property
    def core(self) -> Core:
        """The middle of the low-rank term, as a matrix."""
        if not self.full_core:
            return jnp.diag(self.d)
        gap, unit = jnp.abs(self.d - self.d.T), jnp.sqrt(jnp.abs(self._weights()))
        bound = jnp.maximum(unit[:, None] * unit, jnp.abs(self.d))
        valid = require(gap <= asymmetry_leeway(self.dtype) * bound, ASYMMETRIC_CORE)
        return valid * dense.symmetrize(self.d)

    def _weights(self) -> Float[Array, " k"]:
        return dense.diagonal(self.d) if self.full_core else self.d

    def _weighted(self, rows: Columns) -> Columns:
        return matmul(rows, self.core) if self.full_core else rows * self.d

    def over(self, base: Operator, U: Columns | None = None) -> "LowRankUpdate":
        """The same weights with another base, and perhaps other columns."""
        return self.replace(base=base, U=self.U if U is None else U)

    def merged(self) -> "LowRankUpdate":
        """Nested updates as one, over a base that holds values."""
        if isinstance(self.base, Zero):
            return self.over(with_values(self.base))
        if not isinstance(self.base, LowRankUpdate):
            return self
        inner = self.base.merged()
        if inner.full_core or self.full_core:
            d = block_diag(inner.core, self.core)
        else:
            d = jnp.concatenate([inner.d, self.d])
        U = jnp.concatenate([inner.U, self.U], axis=1)
        return LowRankUpdate(
            inner.base, U, d, positive=inner.positive and self.positive
        )

    def matmul(self, x: Columns) -> Columns:
        return self.base.matmul(x) + matmul(
            self.U, self._weighted(matmul(x.T, self.U)).T
        )

    def transpose(self) -> Operator:
        return self.over(self.base.transpose())

    def diagonal(self) -> Vector:
        return self.base.diagonal() + jnp.sum(self._weighted(self.U) * self.U, axis=1)

    def magnitude(self) -> Vector:
        return self.base.magnitude() + jnp.sum(self.U**2 * jnp.abs(self._weights()), 1)

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        term = matmul(self._weighted(rows.take(self.U)), columns.take(self.U).T)
        return self.base.block(rows, columns) + term

    def _pairs(self, rows: Array, columns: Array) -> Vector:
        term = jnp.sum(self._weighted(self.U[rows]) * self.U[columns], axis=1)
        return self.base._pairs(rows, columns) + term

    def submatrix(self, rows: Rows, columns: Rows) -> Operator | None:
        if rows is not columns:
            return None
        return self.over(principal(self.base, rows), rows.take(self.U))

    def masked(self, mask: Rows) -> Operator:
        return self.over(masked(self.base, mask), mask.take(self.U))

    def scaled(self, scalar: Scalar) -> Operator:
        return self.replace(
            base=scale(self.base, scalar), d=scalar * self.d, positive=False
        )

    def _guarded(self, valid: Guard) -> Operator | None:
        return self.replace(d=valid * self.d) if self.rank else None

    @for_each_member
    @checked
    def as_matrix(self) -> Float[Array, "n n"]:
        matrix = general.all_entries(self)
        if self.positive or not self.base.semidefinite:
            return matrix
        with effort.without_doubts():
            return repaired(matrix, self.magnitude())[0]

    def _has_positive_core(self) -> Array:
        if self.full_core:
            return cholesky.is_semidefinite(self.core, jnp.abs(self._weights()))
        return jnp.all(self.d >= 0)

    def verify(self, need: Need, rows: Rows) -> Guard:
        def as_a_whole() -> Array:
            part = masked(self.merged(), rows.mask())
            assert isinstance(part, LowRankUpdate)
            if sizes.is_tiny(len(rows)) or self.is_best_dense():
                return general.block_is_semidefinite(self, rows)
            if not isinstance(part.base, Diagonal):
                return general.seems_semidefinite(self, rows)
            slack = Diagonal(leeway(self.dtype) * units_of(part.magnitude()))
            return passes(lambda: add(part, slack).factor(Need.DEFINITE).logdet())

        def semidefinite() -> Array:
            by_parts = holds(self.base, need, rows) & self._has_positive_core()
            return proven_or(by_parts, as_a_whole)

        symmetric = self.base.verify(Need.SYMMETRIC, rows) * guard_of(self.core)
        return symmetric * verdict(need, True, semidefinite)

    def is_best_dense(self) -> bool:
        """Whether the dense matrix is no larger than its parts already are."""
        merged = self.merged()
        plain = isinstance(merged.base, Diagonal)
        return merged.rank >= self.shape[0] or (not plain and is_dense(merged.base))

    def factor(self, need: Need) -> Factor:
        merged = self.merged()
        if merged.rank == 0:
            return factor_of(merged.base, need)
        # Elimination cannot start from an indefinite base, though the sum may be valid.
        doubted = effort.is_careful() and not isinstance(merged.base, Diagonal)
        if self.is_best_dense() or (doubted and general.turns_dense(self)):
            return super().factor(need)
        return merged.woodbury(need)

    def woodbury(self, need: Need) -> WoodburyFactor:
        """Pivots and a graded basis wait for the attempt that follows a hasty one."""
        base, plain = self.base, self.positive and self.rank > 0
        if plain and isinstance(base, Diagonal) and effort.assumes(self._weights() > 0):
            d = self.core if self.full_core else self.d
            return CapacitanceFactor.over_positive(base, self.U, d)
        return WoodburyFactor.of(base, self.U, self.core, need)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        merged = self.merged()
        if self.is_best_dense():
            return general.dense_root(self).draw(key, count)
        base_key, own_key = split(key)
        draws = jnp.zeros((self.shape[0], count), self.dtype)
        if not self.is_bare():
            draws = merged.base.draw(base_key, count)
        if merged.positive:
            draws *= require(merged._has_positive_core(), NOT_POSITIVE)
        if merged.positive and merged.full_core:
            return draws + matmul(merged.U, Dense(merged.core).draw(own_key, count))
        white = white_noise(own_key, (merged.rank, count), self.dtype)
        added = jnp.where(merged._weights() > 0, merged._weights(), 0)
        draws += matmul(merged.U, safe_sqrt(added)[:, None] * white)
        if merged.positive or merged.rank == 0:
            return draws
        drawn = LowRankUpdate(merged.base, merged.U, added).factor(Need.SEMIDEFINITE)
        return _reshape_draws(
            draws, drawn, merged.U, dense.add_diagonal(merged.core, -added)
        )

    def is_bare(self) -> bool:
        """Whether it is known, before tracing, to be its low-rank term alone."""
        base = self.base
        return base.is_bare() if isinstance(base, LowRankUpdate) else type(base) is Zero

    def root(self) -> Operator | None:
        if not self.is_bare():
            return None
        merged = self.merged()
        if not merged.full_core:
            return Dense(merged.U * general.root_of_gain(merged.d))
        root = general.dense_root(Dense(merged.core)).root()
        return Dense(matmul(merged.U, symmetric_root(root)))

    def _draws_densely(self) -> bool:
        return self.is_best_dense() or self.merged().base._draws_densely()

    def _subtracts(self) -> bool:
        return self.base._subtracts()

    def _keeps_digits(self) -> bool:
        return True

    def _magnitude_along(self, basis: Float[Array, "k n"]) -> Float[Array, " k"]:
        rows, terms = matmul(basis, self.U), matmul(jnp.abs(basis), jnp.abs(self.U))
        own = jnp.sum(rows**2 * jnp.abs(self._weights()), axis=1)
        return self.base._magnitude_along(basis) + own * junk_penalty(rows, terms)

    def _noise(self) -> Vector:
        return self.base._noise()

    def plan(self) -> str:
        if self.is_best_dense():
            return super().plan()
        return f"Woodbury of rank k = {self.merged().rank}, k base solves + O(nk²)"


def _as_base(base: MatrixLike, dtype: np.dtype, n: int) -> Operator:
    if is_operator(base) or real_array(base, "base").ndim:
        return as_square(base, "base", dtype)
    if not is_traced(base) and base == 0:
        return Zero(n, dtype)
    return Diagonal(as_array(base, "base", dtype), n)


def bare_if_zero(cov: LowRankUpdate) -> LowRankUpdate:
    """A diagonal that is concrete can be seen to be zero."""
    base = cov.base
    if not isinstance(base, Diagonal) or cov._stored or is_traced(base.values):
        return cov
    values = np.asarray(base.values).ravel()
    zero = not values[:1].any() and not values.any()
    return cov.over(Zero(base.size, base.dtype)) if zero else cov


def _reshape_draws(draws: Columns, drawn: Factor, U: Columns, core: Core) -> Columns:
    """Turn draws from N(0, B) into draws from N(0, B + U M Uᵀ), for M of any sign.

    With Uᵀ B⁻¹ U = C Cᵀ and I + Cᵀ M C = R Rᵀ, the map is I + U C⁻ᵀ (R − I) C⁻¹ Uᵀ B⁻¹.
    """
    gram = drawn.gram(U)
    root = CholeskyFactor.of(gram, dense.diagonal(gram), Need.SEMIDEFINITE).lower
    change = matmul(root.T, matmul(core, root))
    inner = dense.add_diagonal(change, 1)
    magnitude = 1 + jnp.abs(dense.diagonal(change))
    white = dense.solve_lower(root, matmul(U.T, drawn.solve(draws)))
    moved = CholeskyFactor.of(inner, magnitude, Need.SEMIDEFINITE).color(white) - white
    return draws + matmul(U, dense.solve_lower(root, moved, transpose=True))


@rules.sums.register(LowRankUpdate, Operator, priority=5)
def _add(a: LowRankUpdate, b: Operator) -> Operator:
    return a.over(add(a.base, b))


@rules.congruences.register(Operator, LowRankUpdate, priority=5)
def _transform(transform: Operator, cov: LowRankUpdate) -> Operator:
    return cov.over(congruence(transform, cov.base), transform.matmul(cov.U))


@rules.congruences.register(Dense, Dense | Diagonal, priority=-1)
def _through_a_tall_map(transform: Dense, cov: Dense | Diagonal) -> Operator:
    zero = Zero(transform.shape[0], cov.dtype)
    d = cov.matrix if isinstance(cov, Dense) else cov.values
    return LowRankUpdate(zero, transform.matrix, d, positive=cov.semidefinite)
