"""The operator `base + U diag(d) Uᵀ`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float, PRNGKeyArray

from ..._core.algebra import scale
from ..._core.dense_factor import CholeskyFactor
from ..._core.factor import Columns, Factor, Need, Scalar, Vector
from ..._core.inputs import (
    MatrixLike,
    VectorLike,
    as_array,
    as_square,
    common_dtype,
    expect_shape,
)
from ..._core.operator import Operator
from ..._core.restriction import masked, principal
from ..._core.selection import Mask, Selection
from ..._numerics import dense
from ..._numerics.dense import matmul
from ..._numerics.roundoff import safe_sqrt
from ..dense import Dense
from ..diagonal import Diagonal
from .woodbury import Core, WoodburyFactor


class LowRankUpdate(Operator):
    """`base + U diag(d) Uᵀ`, never formed.

    Solves, log-determinants, draws and conditioning cost O(nk²) over a diagonal base,
    which may hold zeros. Any other structured base must itself be definite.

    Args:
        base: An n × n matrix of any kind, another `LowRankUpdate` included.
        U: An `(n, k)` array.
        d: k weights of either sign, a scalar, or a symmetric `(k, k)` array in place
            of `diag(d)`. The default is ones.
        positive: Declares the low-rank term positive semidefinite.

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

    def __init__(
        self,
        base: MatrixLike,
        U: MatrixLike,
        d: VectorLike | None = None,
        *,
        positive: bool = False,
    ):
        dtype = common_dtype(base, U, d)
        self.base = as_square(base, "base", dtype)
        columns = as_array(U, "U", dtype)
        self.U = columns[:, None] if columns.ndim == 1 else columns
        expect_shape(self.U.shape, (self.base.shape[0], None), "U")
        rank = self.U.shape[1]
        weights = as_array(1 if d is None else d, "d", dtype)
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
        return dense.symmetrize(self.d) if self.full_core else jnp.diag(self.d)

    def _weights(self) -> Float[Array, " k"]:
        return dense.diagonal(self.d) if self.full_core else self.d

    def _weighted(self, rows: Columns) -> Columns:
        return matmul(rows, self.core) if self.full_core else rows * self.d

    def over(self, base: Operator, U: Columns | None = None) -> "LowRankUpdate":
        """The same weights with another base, and perhaps other columns."""
        columns = self.U if U is None else U
        return LowRankUpdate(base, columns, self.d, positive=self.positive)

    def merged(self) -> "LowRankUpdate":
        """Nested updates as one."""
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

    def block(self, rows: Selection, columns: Selection) -> Float[Array, "r c"]:
        term = matmul(self._weighted(rows.take(self.U)), columns.take(self.U).T)
        return self.base.block(rows, columns) + term

    def submatrix(self, rows: Selection, columns: Selection) -> Operator | None:
        if rows is not columns:
            return None
        return self.over(principal(self.base, rows), rows.take(self.U))

    def masked(self, mask: Mask) -> Operator:
        return self.over(
            masked(self.base, mask), jnp.where(mask.keep[:, None], self.U, 0)
        )

    def scaled(self, scalar: Scalar) -> Operator:
        return LowRankUpdate(scale(self.base, scalar), self.U, scalar * self.d)

    def verify_symmetric(self, rows: Selection | None = None) -> Scalar | float:
        return self.base.verify_symmetric(rows)

    def is_best_dense(self) -> bool:
        """Whether the dense matrix is no larger than its parts already are."""
        flat, n = self.merged(), self.shape[0]
        tiny = n <= 4 * dense.SMALL and not isinstance(flat.base, Diagonal)
        return isinstance(flat.base, Dense) or flat.rank >= n or tiny

    def factor(self, need: Need) -> Factor:
        flat = self.merged()
        if flat.rank == 0:
            return flat.base.factor(need)
        if self.is_best_dense():
            return super().factor(need)
        return WoodburyFactor.of(flat.base, flat.U, flat.core, need)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        flat = self.merged()
        if self.is_best_dense():
            return super().draw(key, count)
        base_key, own_key = jax.random.split(key)
        white = jax.random.normal(own_key, (flat.rank, count), self.dtype)
        draws = flat.base.draw(base_key, count)
        if flat.positive and flat.full_core:
            return draws + matmul(flat.U, Dense(flat.core).draw(own_key, count))
        added = jnp.where(flat._weights() > 0, flat._weights(), 0)
        draws += matmul(flat.U, safe_sqrt(added)[:, None] * white)
        if flat.positive or flat.rank == 0:
            return draws
        drawn = LowRankUpdate(flat.base, flat.U, added).factor(Need.SEMIDEFINITE)
        return _reshape_draws(
            draws, drawn, flat.U, dense.add_diagonal(flat.core, -added)
        )

    def plan(self) -> str:
        if self.is_best_dense():
            return super().plan()
        return f"Woodbury of rank k = {self.merged().rank}, k base solves + O(nk²)"


def _reshape_draws(draws: Columns, drawn: Factor, U: Columns, core: Core) -> Columns:
    """Turn draws from N(0, B) into draws from N(0, B + U M Uᵀ), for M of any sign.

    With Uᵀ B⁻¹ U = C Cᵀ and I + Cᵀ M C = R Rᵀ, the map is I + U C⁻ᵀ (R − I) C⁻¹ Uᵀ B⁻¹.
    """
    gram = drawn.gram(U)
    root = CholeskyFactor.of(gram, dense.diagonal(gram), Need.SEMIDEFINITE).lower
    change = matmul(root.T, matmul(core, root))
    inner = dense.add_diagonal(change, jnp.ones((), U.dtype))
    magnitude = 1 + jnp.abs(dense.diagonal(change))
    white = dense.solve_lower(root, matmul(U.T, drawn.solve(draws)))
    moved = CholeskyFactor.of(inner, magnitude, Need.SEMIDEFINITE).color(white) - white
    return draws + matmul(U, dense.solve_lower(root, moved, transpose=True))
