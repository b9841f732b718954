"""The Kronecker product, and its factor made of its factors' own."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ..._core import general
from ..._core.algebra import scale
from ..._core.diagonal import Diagonal
from ..._core.factor import Columns, Factor, Need, Scalar, Vector
from ..._core.inputs import MatrixLike, as_operator, common_dtype
from ..._core.operator import Operator
from ..._core.refusal import Guard
from ..._core.rows import Rows
from ..._numerics import sizes
from ..._numerics.loops import total
from ..._numerics.roundoff import positive_or_one
from ..grid import Grid, GridFactor
from .eigenbasis import outer
from .spectral import as_term, is_uniform, spectral_factor

Step = Callable[[Columns], Columns]


def by_axes(steps: Sequence[Step], sides: Sequence[int], x: Columns) -> Columns:
    """Apply one map along each axis of the grid that the rows of `x` lie on."""
    count, rest = x.shape[1], list(sides)
    for step in steps:
        side, *rest = rest
        # The axis just mapped goes last, which brings the next one to the front.
        image = step(x.reshape(side, math.prod(rest) * count))
        x, rest = image.T, [*rest, len(image)]
    return x.reshape(count, math.prod(rest)).T


def places(cells: Rows, sides: Sequence[int]) -> list[Rows]:
    """The position of each cell along each axis."""
    along = jnp.unravel_index(cells.indices(), tuple(sides))
    return [Rows(side, i, unique=False) for i, side in zip(along, sides, strict=True)]


def as_factors(kind: type, factors: Sequence[MatrixLike]) -> tuple[Operator, ...]:
    """The arguments as operators of one dtype, with those of `kind` opened up."""
    if not factors:
        raise ValueError(f"`{kind.__name__}` needs at least one factor.")
    dtype, opened = common_dtype(*factors), []
    for position, factor in enumerate(factors):
        operator = as_operator(factor, f"factors[{position}]", dtype)
        if 0 in operator.shape:
            raise ValueError(f"`factors[{position}]` is empty: shape {operator.shape}.")
        opened += operator.children() if isinstance(operator, kind) else [operator]
    return tuple(opened)


class Kronecker(Grid):
    """`factors[0] ⊗ factors[1] ⊗ …` as `numpy.kron` orders it, never formed.

    It is the covariance of a separable field on a grid that is flattened row by row.
    For n cells and sides m, a product costs O(n Σm), and a solve or log-determinant
    adds O(Σm³). That holds with noise too, if it is a scalar or a `Kronecker` of the
    same sides. As a covariance, each factor must be one.

    Args:
        *factors: Matrices of any kind and shape.

    Examples:
        >>> import schurx as sx
        >>> side = [[2, 1], [1, 2]]
        >>> seen = [True, True, True, False]
        >>> prior = sx.Kronecker(side, side)
        >>> mean, cov = sx.observe([0] * 4, prior, None, [1] * 4, 1, mask=seen)
        >>> round(11 * float(mean[3]), 6), round(11 * float(sx.variance(cov)[3]), 6)
        (7.0, 29.0)
    """

    factors: tuple[Operator, ...]

    def __init__(self, *factors: MatrixLike):
        self.factors = as_factors(Kronecker, factors)

    @property
    def heights(self) -> tuple[int, ...]:
        return tuple(factor.shape[0] for factor in self.factors)

    @property
    def sides(self) -> tuple[int, ...]:
        return tuple(factor.shape[1] for factor in self.factors)

    @property
    def square_factors(self) -> bool:
        return self.heights == self.sides

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(self.heights), math.prod(self.sides)

    @property
    def dtype(self) -> np.dtype:
        return self.factors[0].dtype

    @property
    def symmetric(self) -> bool:
        return all(factor.symmetric for factor in self.factors)

    @property
    def semidefinite(self) -> bool:
        return all(factor.semidefinite for factor in self.factors)

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        return by_axes([factor.matmul for factor in self.factors], self.sides, x)

    def transpose(self) -> Operator:
        return Kronecker(*(factor.transpose() for factor in self.factors))

    def diagonal(self) -> Vector:
        if not self.square_factors:
            return super().diagonal()
        return outer(factor.diagonal() for factor in self.factors).ravel()

    def magnitude(self) -> Vector:
        if not self.square_factors:
            return super().magnitude()
        return outer(factor.magnitude() for factor in self.factors).ravel()

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        if rows.index is None and columns.index is None:
            whole = (F.block(*map(Rows, F.shape)) for F in self.factors)
            return functools.reduce(jnp.kron, whole)
        parts = self.factors, places(rows, self.heights), places(columns, self.sides)
        return functools.reduce(jnp.multiply, map(entries, *parts))

    def _pairs(self, rows: Array, columns: Array) -> Vector:
        def along(index: Array, sides: Sequence[int]) -> list[Array]:
            steps = (math.prod(sides[j + 1 :]) for j in range(len(sides)))
            return [
                index // step % side for step, side in zip(steps, sides, strict=True)
            ]

        parts = self.factors, along(rows, self.heights), along(columns, self.sides)
        return math.prod(F._pairs(i, j) for F, i, j in zip(*parts, strict=True))  # type: ignore[return-value]

    def scaled(self, scalar: Scalar) -> "Kronecker":
        return Kronecker(scale(self.factors[0], scalar), *self.factors[1:])

    def promised(self) -> Operator:
        if not self.square_factors:
            return self
        return Kronecker(*map(general.promise, self.factors))

    def verify(self, need: Need, rows: Rows) -> Guard:
        if not self.square_factors:
            return super().verify(need, rows)
        if need is Need.SEMIDEFINITE and general.are_few(rows):
            few = general.verdict(
                need, True, lambda: general.block_is_semidefinite(self, rows)
            )
            return self.verify(Need.SYMMETRIC, rows) * few
        return math.prod(general.verified(factor, need) for factor in self.factors)

    def masked(self, mask: Rows) -> Operator | None:
        return super().masked(mask) if self.square_factors else None

    @property
    def _has_short_sides(self) -> bool:
        """Past this, a factor's own structure is worth more than its eigenbasis."""
        return all(
            is_uniform(F) or sizes.fits_in_reserve(*F.shape) for F in self.factors
        )

    def _by_factors(self, need: Need) -> "KroneckerFactor":
        factors = tuple(general.factor_of(factor, need) for factor in self.factors)
        jitter = jnp.zeros(self.shape[0], self.dtype)
        return KroneckerFactor(jitter, jnp.ones((), self.dtype), factors)

    def whole_factor(self, need: Need) -> GridFactor:
        if not self._has_short_sides:
            return self._by_factors(Need.DEFINITE)
        term = as_term(self.factors)
        metric = tuple(
            jnp.diag(positive_or_one(jnp.diagonal(F))) if F.ndim else jnp.ones_like(F)
            for F in lax.stop_gradient(term)
        )
        valid = general.verified(self, Need.SYMMETRIC)
        return spectral_factor((term,), self.sides, metric, valid, need)

    def factor(self, need: Need) -> Factor:
        if not self.square_factors:
            return Operator.factor(self, need)
        # A jitter on each factor would multiply to far less than round-off.
        return self.whole_factor(need) if need.allows_jitter else self._by_factors(need)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        if not self.square_factors:
            return super().draw(key, count)
        return _draw_by_axes(self.factors, key, count)

    def root(self) -> Operator | None:
        if not self.square_factors:
            return None
        return Kronecker(*map(general.root_of, self.factors))

    def plan(self) -> str:
        if not self.square_factors:
            return super().plan()
        methods = "; ".join(dict.fromkeys(factor.plan() for factor in self.factors))
        return f"Kronecker product, one factorisation for each side ({methods})"


def entries(factor: Operator, rows: Rows, columns: Rows) -> Array:
    """A block of one factor, whose indices repeat many times over on a large grid."""
    if math.prod(factor.shape) > len(rows) * len(columns):
        return factor.block(rows, columns)
    return general.densified(factor)[rows.indices()[:, None], columns.indices()]


def _draw_by_axes(
    factors: Sequence[Operator], key: PRNGKeyArray, count: int
) -> Columns:
    """The longest axis draws in its own way, and dense roots colour the others."""
    sides = [factor.shape[0] for factor in factors]
    longest = max(
        range(len(sides)), key=lambda j: (not is_uniform(factors[j]), sides[j])
    )
    others = sides[:longest] + sides[longest + 1 :]
    draws = factors[longest].draw(key, math.prod(others) * count)
    draws = jnp.moveaxis(draws.reshape(sides[longest], *others, count), 0, longest)

    def color(axis: int, white: Columns) -> Columns:
        factor = factors[axis]
        if axis == longest:
            return white
        if isinstance(factor, Diagonal):
            return factor.root().matmul(white)
        return general.dense_root(factor).color(white)

    steps = [functools.partial(color, axis) for axis in range(len(sides))]
    return by_axes(steps, sides, draws.reshape(math.prod(sides), count))


class KroneckerFactor(GridFactor):
    factors: tuple[Factor, ...]

    @property
    def _sides(self) -> list[int]:
        return [factor.diagonal_like.size for factor in self.factors]

    def solve(self, rhs: Columns) -> Columns:
        return self.valid * by_axes(
            [factor.solve for factor in self.factors], self._sides, rhs
        )

    def logdet(self) -> Scalar:
        copies = (len(self.jitter) // side for side in self._sides)
        return self.valid * total(
            k * F.logdet() for k, F in zip(copies, self.factors, strict=True)
        )

    def inverse_diagonal(self) -> Vector:
        return (
            self.valid
            * outer(factor.inverse_diagonal() for factor in self.factors).ravel()
        )
