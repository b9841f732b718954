"""Diagonal matrices, and multiples of the identity."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._core import rules
from .._core.algebra import Picker, scale
from .._core.evidence import Evidence, Pooled, Update, pool
from .._core.factor import (
    CONTRADICTION,
    NOT_DEFINITE,
    Columns,
    Factor,
    Need,
    Scalar,
    Vector,
)
from .._core.operator import NEGATIVE_VARIANCE, Operator
from .._core.refusal import require
from .._core.selection import Mask, Selection
from .._numerics.roundoff import epsilon, log_gap, safe_sqrt


class Diagonal(Operator):
    """`diag(values)`. With one scalar value it is a multiple of the identity."""

    values: Float[Array, "#n"]
    size: int = eqx.field(static=True)
    uniform: bool = eqx.field(static=True)
    declared: bool = eqx.field(static=True)

    def __init__(self, values: Array, size: int | None = None, declared: bool = False):
        self.values, self.uniform, self.declared = values, values.ndim == 0, declared
        self.size = len(values) if size is None else size

    @property
    def shape(self) -> tuple[int, int]:
        return self.size, self.size

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def symmetric(self) -> bool:
        return True

    @property
    def semidefinite(self) -> bool:
        return self.declared

    def is_batched(self) -> bool:
        return self.values.ndim > (not self.uniform)

    def diagonal(self) -> Vector:
        return jnp.broadcast_to(self.values, (self.size,))

    def matmul(self, x: Columns) -> Columns:
        return self.diagonal()[:, None] * x

    def transpose(self) -> Operator:
        return self

    def block(self, rows: Selection, columns: Selection) -> Float[Array, "r c"]:
        hits = rows.indices()[:, None] == columns.indices()
        return jnp.where(hits, rows.take(self.diagonal())[:, None], 0)

    def submatrix(self, rows: Selection, columns: Selection) -> Operator | None:
        if rows is not columns or not rows.unique:
            return None
        values = self.values if self.uniform else rows.take(self.values)
        return Diagonal(values, len(rows), self.declared)

    def masked(self, mask: Mask) -> Operator:
        return Diagonal(jnp.where(mask.keep, self.values, 1), None, self.declared)

    def scaled(self, scalar: Scalar) -> Operator:
        return Diagonal(scalar * self.values, self.size)

    def promised(self) -> Operator:
        return Diagonal(self.values, self.size, True)

    def factor(self, need: Need) -> "DiagonalFactor":
        values = self.diagonal()
        if need is Need.SEMIDEFINITE:
            valid = require((values >= 0) & (values < jnp.inf), NEGATIVE_VARIANCE)
        else:
            size = jnp.abs(values) if need is Need.INVERTIBLE else values
            valid = require((size > 0) & (size < jnp.inf), NOT_DEFINITE)
        return DiagonalFactor(valid * values)

    def plan(self) -> str:
        return "entry by entry, O(n)"


class DiagonalFactor(Factor):
    """Entries that are zero get no weight."""

    values: Vector

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.values.shape, self.values.dtype)

    def inverse_diagonal(self) -> Vector:
        zero = self.values == 0
        return jnp.where(zero, 0, 1 / jnp.where(zero, 1, self.values))

    def solve(self, rhs: Columns) -> Columns:
        return self.inverse_diagonal()[:, None] * rhs

    def logdet(self) -> Scalar:
        return jnp.sum(jnp.log(jnp.abs(self.values)))

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        white = jax.random.normal(key, (len(self.values), count), self.values.dtype)
        return safe_sqrt(self.values)[:, None] * white

    def verify_fit(self, rhs: Vector, solution: Vector, size: Vector) -> Scalar:
        fits = jnp.abs(rhs) <= 64 * epsilon(rhs.dtype) * size
        return require(fits | (self.values != 0), CONTRADICTION)

    def definite(self) -> Factor:
        return DiagonalFactor(self.values * require(self.values > 0, NOT_DEFINITE))


@rules.sums.register(Diagonal, Diagonal, priority=20)
def _add(a: Diagonal, b: Diagonal) -> Operator:
    return Diagonal(a.values + b.values, a.size, a.declared and b.declared)


@rules.products.register(Diagonal, Operator, priority=20)
def _multiply_left(a: Diagonal, b: Operator) -> Operator | None:
    if isinstance(b, Diagonal):
        return Diagonal(a.values * b.values, a.size)
    return scale(b, a.values) if a.uniform else None


@rules.products.register(Operator, Diagonal, priority=20)
def _multiply_right(a: Operator, b: Diagonal) -> Operator | None:
    return scale(a, b.values) if b.uniform else None


@rules.congruences.register(Diagonal, Operator, priority=20)
def _rescale(transform: Diagonal, cov: Operator) -> Operator | None:
    if isinstance(cov, Diagonal):
        return Diagonal(transform.values**2 * cov.values, cov.size, cov.declared)
    return scale(cov, transform.values**2) if transform.uniform else None


@rules.congruences.register(Picker, Diagonal, priority=20)
def _spread(picker: Picker, cov: Diagonal) -> Operator | None:
    if not picker.transposed or picker.selection.index is None:
        return None
    return Diagonal(picker.selection.spread(cov.diagonal()), None, cov.declared)


def pooled(evidence: Evidence) -> Pooled | None:
    """The evidence merged by variable, if it is independent readings of variables."""
    noise = evidence.noise
    if evidence.selection is None or not (noise is None or isinstance(noise, Diagonal)):
        return None
    variance = jnp.zeros_like(evidence.residual) if noise is None else noise.diagonal()
    return pool(evidence, variance)


def kept_share(prior: Vector, readings: Pooled) -> Vector:
    """The share of each independent prior variance that a reading leaves."""
    total = prior + readings.variance
    share = readings.variance / jnp.where(total == 0, 1, total)
    return jnp.where(readings.evidence.seen, share, 1)


@rules.updates.register(Diagonal, priority=20)
def _update(prior: Diagonal, evidence: Evidence) -> Update | None:
    readings = pooled(evidence)
    if readings is None:
        return None
    data, variances = readings.evidence, prior.variance()
    innovation = Diagonal(jnp.where(data.seen, variances + readings.variance, 1))

    def posterior() -> tuple[Vector, Operator]:
        factor = innovation.factor(Need.SEMIDEFINITE)
        weights = factor.inverse_diagonal() * data.residual
        kept = variances * factor.verify_fit(data.residual, weights, data.size)
        return kept * weights, Diagonal(kept * kept_share(kept, readings), None, True)

    def log_evidence() -> Scalar:
        density = data.log_density(innovation.factor(Need.DEFINITE))
        return density + readings.log_remainder()

    return Update(posterior, log_evidence)


@rules.solve_traces.register(Diagonal, Operator, priority=20)
def _weighted_trace(a: Diagonal, b: Operator) -> Scalar:
    return jnp.sum(a.factor(Need.DEFINITE).inverse_diagonal() * b.diagonal())


@rules.solve_traces.register(Operator, Diagonal, priority=20)
def _trace_of_inverse(a: Operator, b: Diagonal) -> Scalar:
    return jnp.sum(a.factor(Need.DEFINITE).inverse_diagonal() * b.values)


@rules.divergences.register(Diagonal, Diagonal, priority=20)
def _divergence(p: Diagonal, q: Diagonal) -> Scalar:
    first, second = (each.factor(Need.DEFINITE).values for each in (p, q))
    return 0.5 * jnp.sum(log_gap((first - second) / second, first / second))
