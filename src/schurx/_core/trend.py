"""Generalised least squares for the coefficients of flat directions.

Data `G β + ε` with `cov(ε) = S` give β the precision `Gᵀ S⁻¹ G`. Forming that would
square the condition number of raw powers or map coordinates. So a pivoted QR of G first
changes coordinates, and finds the directions that the data leave undetermined.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._numerics import dense, effort, lapack, roundoff, square_root
from .._numerics.dense import matmul
from .._numerics.lapack import Square
from .._numerics.roundoff import positive_or_one
from .dense_factor import CholeskyFactor
from .directions import Directions
from .factor import Columns, Need, Scalar, Vector, spoiled
from .refusal import Guard, require, unless_doubtful

Coefficients = Float[Array, " k"]
Flags = Bool[Array, " k"]

SWAMPED = (
    "A flat direction grows so large, where the rest of the prior explains it, that "
    "rounding loses what the data say of it. Give it a finite variance."
)


class Grading(NamedTuple):
    """A frozen change of coordinates that makes the `live` columns orthonormal.

    They come first. Each of the others loses its part along them.
    """

    scale: Coefficients
    order: Int[Array, " k"]
    triangle: Square
    live: Flags

    @classmethod
    def of(
        cls, columns: Columns, size: Columns, least: float, count: Array | int
    ) -> "Grading":
        """Up to `count` columns are live, while what is left exceeds `least · size`."""
        (m, k), largest = columns.shape, _largest(size, 0)
        scale = largest * positive_or_one(jnp.linalg.norm(size / largest, axis=0))
        tall = jnp.pad(columns / scale, ((0, max(k - m, 0)), (0, 0)))
        _, triangle, order = lapack.pivoted_qr(tall)
        clear = ~(jnp.abs(dense.diagonal(triangle)) <= least) & (jnp.arange(k) < count)
        live = jnp.cumsum(~clear) == 0
        triangle = jnp.where(live[:, None], triangle, jnp.eye(k, dtype=tall.dtype))
        return cls(scale, order, triangle, live)

    @classmethod
    def of_some(cls, columns: Columns, some: Flags) -> "Grading":
        """Of columns that are known to be independent. The others count as zero."""
        columns = lax.stop_gradient(some * columns)
        return cls.of(columns, jnp.abs(columns), 0, jnp.sum(some))

    def __call__(self, columns: Columns) -> Columns:
        ordered = jnp.take(columns / self.scale, self.order, axis=1, mode="clip")
        return dense.solve_lower(self.triangle.T, ordered.T).T

    def log_stretches(self) -> Coefficients:
        pivots = jnp.abs(dense.diagonal(self.triangle))
        return jnp.log(self.scale[self.order]) + jnp.log(pivots)


def _largest(x: Columns, axis: int) -> Array:
    return positive_or_one(jnp.max(x, axis=axis, initial=0))


def _padded(gram: Square, live: Flags) -> Square:
    return dense.add_diagonal(live[:, None] * live * dense.symmetrize(gram), ~live)


def _gram_factor(gram: Square, live: Flags) -> CholeskyFactor:
    gram = _padded(gram, live)
    return CholeskyFactor.of(gram, dense.diagonal(gram), Need.DEFINITE, True)


class Orthonormal(NamedTuple):
    """The differentiable change of coordinates that makes some columns orthonormal."""

    grading: Grading
    factor: CholeskyFactor

    @classmethod
    def of(cls, columns: Columns, grading: Grading) -> "Orthonormal":
        graded = grading(columns)
        return cls(grading, _gram_factor(matmul(graded.T, graded), grading.live))

    def __call__(self, columns: Columns) -> Columns:
        return self.factor.whiten((self.grading.live * self.grading(columns)).T).T

    def logdet(self) -> Scalar:
        """That of the columns' Gram matrix."""
        stretches = self.grading.live * self.grading.log_stretches()
        return self.factor.logdet() + 2 * jnp.sum(stretches)


class Trend(NamedTuple):
    """The coordinates that suit the flat directions as m readings see them."""

    steps: tuple[Grading, ...]
    read: Columns
    """G in the new coordinates, with exact zeros in the columns that are not live."""
    dual: Columns
    """Frozen, with `dualᵀ read` about the identity on the live columns."""
    blur: Columns
    """The rounding of G, on the scale of the first step."""
    valid: Guard

    @classmethod
    def of(cls, seen: Directions, variances: Vector | None = None) -> "Trend":
        """`variances` are those of the readings, if they are worth knowing."""
        (m, k), values = seen.columns.shape, lax.stop_gradient(seen.values)
        eps = roundoff.arithmetic_epsilon(values.dtype)
        size = seen.rounding() / eps + (4 + math.sqrt(m)) * jnp.abs(values)
        # The rank must not depend on the units of any row or column.
        weights = 1 / _largest(size / _largest(size, 0), 1)[:, None]
        least = 2 * (1 + math.sqrt(k)) * eps
        first = Grading.of(weights * values, weights * size, least, k)
        blur, valid = eps * weights * size, _unless_close(first, values)
        trend = cls((), seen.values, values, blur, valid)._after(first, weights)
        if variances is None:
            return trend
        weights = lax.rsqrt(roundoff.units_of(lax.stop_gradient(variances)))[:, None]
        return trend._after(Grading.of_some(weights * trend.read, first.live), weights)

    def _after(self, step: Grading, weights: Columns | float) -> "Trend":
        read = step(self.read)
        read -= lax.stop_gradient(~step.live * read)
        dual = lax.stop_gradient(weights * (weights * read))
        return self._replace(steps=(*self.steps, step), read=read, dual=dual)

    def refined(self, solve: Callable[[Columns], Columns]) -> "Trend":
        """In coordinates that suit a nearly singular S, given its frozen `solve`."""
        read, live = lax.stop_gradient(self.read), self.live
        k, dtype = len(live), read.dtype

        def gram(basis: Square) -> Square:
            columns = matmul(read, basis.T)
            return _padded(matmul(columns.T, solve(columns)), live)

        unit = jnp.eye(k, dtype=dtype)
        basis, _ = square_root.whitening_basis(gram, dense.diagonal(gram(unit)))
        triangle = jnp.where(live, dense.solve_lower(basis, unit).T, unit)
        trend = self._after(
            Grading(jnp.ones(k, dtype), jnp.arange(k), triangle, live), 1
        )
        return trend._replace(dual=solve(trend.dual))

    @property
    def live(self) -> Flags:
        return self.steps[0].live

    def graded(self, columns: Columns) -> Columns:
        for step in self.steps:
            columns = step(columns)
        return columns

    def rough_fit(self, data: Columns) -> Float[Array, "k c"]:
        """Coefficients whose trend takes the bulk of the data away."""
        return lax.stop_gradient(matmul(self.dual.T, data))

    def fitted(self, solved: Columns) -> "Fit":
        """Given `S⁻¹ read`."""
        live, gram = self.live, matmul(self.read.T, solved)
        factor = _gram_factor(gram, live)
        terms = lax.stop_gradient(jnp.sum(jnp.abs(self.read * solved), axis=0))
        least = 1024 * roundoff.arithmetic_epsilon(gram.dtype) * terms
        factor = spoiled(factor, require(~(dense.diagonal(gram) < least), SWAMPED))
        coupling = factor.solve(live[:, None] * ~live * gram)
        fit = Fit(self, factor, coupling, None)
        if not effort.is_careful():  # Then only a column of zeros is undetermined.
            return fit
        axes = fit.unknown(self.graded(jnp.eye(len(live), dtype=gram.dtype)))
        return fit._replace(null=Orthonormal.of(axes, Grading.of_some(axes, ~live)))


def _unless_close(first: Grading, values: Columns) -> Guard:
    """Leave every close call on the rank to a careful attempt."""
    if effort.reached(effort.Effort.CAREFUL):
        return 1.0
    pivots, absent = jnp.abs(dense.diagonal(first.triangle)), jnp.all(values == 0, 0)
    least = roundoff.margin(values.dtype) / (5 + math.sqrt(len(values)))
    return unless_doubtful(jnp.where(first.live, pivots > least, absent[first.order]))


class Fit(NamedTuple):
    """What the data say of the coefficients. Columns come in graded coordinates."""

    trend: Trend
    factor: CholeskyFactor
    """Of the precision of the live coefficients."""
    coupling: Square
    """Zero, but its derivative turns the undetermined directions."""
    null: Orthonormal | None
    """Makes those orthonormal in the caller's coefficients."""

    def known(self, columns: Columns) -> Columns:
        """The determined directions, each scaled to a posterior variance of 1."""
        return self.trend.valid * self.factor.whiten((self.trend.live * columns).T).T

    def unknown(self, columns: Columns) -> Columns:
        """The undetermined directions, with zeros in the other columns."""
        left = ~self.trend.live * columns - matmul(columns, self.coupling)
        return left if self.null is None else self.null(left)

    def left_flat(self, given: Directions, moved: Columns) -> Directions:
        """Of directions that the data have `moved`, those that are still flat."""
        trend, k = self.trend, len(self.coupling)
        axes = jnp.abs(self.unknown(trend.graded(jnp.eye(k, dtype=moved.dtype))))
        # An error in the readings' directions is answered along the determined ones.
        reach = jnp.linalg.norm(trend.live * trend.steps[0](given.values), axis=1)
        blur = jnp.linalg.norm(matmul(trend.blur, axes), axis=0)
        error = matmul(given.rounding(), axes) + reach[:, None] * blur
        return Directions.computed(self.unknown(moved), error)

    def shortest(self, columns: Columns, flat: Directions) -> Columns:
        """The columns less their part that no data speak of, as a wide prior leaves."""
        if self.null is None:
            return columns
        axes = self.trend.graded(jnp.eye(len(self.coupling), dtype=columns.dtype))
        overlap = matmul(self.unknown(axes).T, self.trend.live * axes)
        return columns - matmul(flat.columns, overlap)

    def log_volume(self) -> Scalar:
        """`log pdet(Gᵀ S⁻¹ G / 2π)`, in the caller's coefficients."""
        stretches = sum(step.log_stretches() for step in self.trend.steps)
        live, logdet = self.trend.live, self.factor.logdet()
        if self.null is None:
            logdet += 2 * jnp.sum(live * stretches)
        else:
            logdet += 2 * jnp.sum(stretches) + self.null.logdet()
        count = jnp.sum(live, dtype=logdet.dtype)
        return self.trend.valid * (logdet - count * math.log(2 * math.pi))
