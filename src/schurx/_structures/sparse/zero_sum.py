"""Fields on a graph that sum to zero on each connected component."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from ..._core import rules
from ..._core.evidence import LOG_2PI, Evidence, Update
from ..._core.factor import CONTRADICTION, Columns, Factor, Need, Scalar, Vector
from ..._core.inputs import MatrixLike, as_square, is_operator
from ..._core.operator import Operator, clip_variance
from ..._core.refusal import checked, is_traced, require
from ..._core.selection import Mask
from ..._numerics.roundoff import epsilon, positive_or_one
from ..diagonal import pooled
from ..inverse.operator import PINNED
from .components import Components
from .operator import Entries, Sparse, SparseFactor
from .pattern import gather

NOT_LAPLACIAN = (
    "`Q` is not a Laplacian: its rows must sum to zero, and hold no NaN or infinity. "
    "For a field with a ground, use `inv(Q)`."
)
SINGULAR = (
    "An `intrinsic` covariance is singular, so it has no inverse and no stored factor. "
    "Its `log_prob`, `entropy` and `logdet` are taken on the subspace of zero sums."
)
DIFFERENT_SUBSPACES = "The two fields have different connected components."


def intrinsic(Q: MatrixLike) -> Operator:
    """The covariance `Q⁺` of a Laplacian field that sums to zero on each component.

    This is the ICAR prior. An isolated node is zero. There is no jitter: one node of
    each component is pinned and the field is then centred, at the cost of one sparse
    factorisation. With c components, `log_prob` is the density of the centred
    `x − loc` in n − c dimensions, and `logdet` is `−log pdet Q`.

    Args:
        Q: A symmetric n × n matrix whose rows sum to zero, as from `graph_precision`.

    Examples:
        >>> import schurx as sx
        >>> cov = sx.intrinsic(sx.graph_precision([[0, 1], [1, 2]]))
        >>> (9 * sx.variance(cov)).round(6).tolist()
        [5.0, 2.0, 5.0]
    """
    matrix = as_square(Q if is_operator(Q) or is_traced(Q) else Sparse(Q), "Q")
    if not isinstance(matrix, Sparse):
        values = matrix.densified().ravel()
        pattern, _ = gather(matrix.shape, *np.indices(matrix.shape).reshape(2, -1))
        matrix = Sparse(Entries(values, pattern))
    return _intrinsic(matrix)


@checked
def _intrinsic(laplacian: Sparse) -> Operator:
    n, dtype = laplacian.shape[0], laplacian.dtype
    ones = jnp.ones((n, 1), dtype)
    terms = np.bincount(laplacian.pattern.rows, minlength=n)[:, None]
    size = laplacian.with_values(jnp.abs(laplacian.values)).matmul(ones)
    valid = laplacian.verify_symmetric()
    balanced = jnp.abs(laplacian.matmul(ones)) <= 16 * epsilon(dtype) * terms * size
    valid *= require(balanced, NOT_LAPLACIAN)
    precision = Sparse(laplacian.scaled(jnp.asarray(valid, dtype)), mirrored=True)
    everywhere = jnp.ones(n, bool)
    return Intrinsic(precision, Components.of(laplacian), everywhere, everywhere)


class Intrinsic(Operator):
    """The covariance of a field with energy `xᵀ precision x` and zero component sums.

    Nodes outside `free` are known exactly. A component is `floating` until it has a
    reading, and until then its precision is singular.
    """

    precision: Sparse
    components: Components
    free: Bool[Array, " n"]
    floating: Bool[Array, " n"]

    @property
    def shape(self) -> tuple[int, int]:
        return self.precision.shape

    @property
    def dtype(self) -> np.dtype:
        return self.precision.dtype

    @property
    def semidefinite(self) -> bool:
        return True

    @property
    def active(self) -> Bool[Array, " n"]:
        """The free nodes, less one anchor in each floating component."""
        return self.free & ~(self.floating & self.components.first)

    def anchored(self) -> "_Anchored":
        active = self.active
        factor = self.precision.masked(Mask(active)).cholesky()
        response = factor.solve(active[:, None].astype(self.dtype))[:, 0]
        direction = jnp.where(self.floating, 1, response)
        weight = positive_or_one(self.components.total(direction))
        return _Anchored(self, factor, response, direction / weight, weight)

    def transpose(self) -> Operator:
        return self

    def matmul(self, x: Columns) -> Columns:
        field = self.anchored()
        pulled = x - self.components.total(field.share[:, None] * x)
        return field.centre(field.solve(pulled))

    def diagonal(self) -> Vector:
        field = self.anchored()
        own = self.active * field.factor.inverse_diagonal()
        common = field.share**2 * self.components.total(field.response)
        variances = own - 2 * field.share * field.response + common
        return clip_variance(variances, own + common)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        field = self.anchored()
        return field.centre(
            self.active[:, None] * field.factor.draw_inverse(key, count)
        )

    def scaled(self, scalar: Scalar) -> Operator:
        return dataclasses.replace(self, precision=self.precision.scaled(1 / scalar))

    def factor(self, need: Need) -> Factor:
        if need is not Need.SEMIDEFINITE:
            raise ValueError(SINGULAR)
        return super().factor(need)

    def density(self) -> tuple[Factor, Scalar]:
        first = self.components.first
        sizes = self.components.total(jnp.ones(self.shape[0], self.dtype))
        logdet = jnp.sum(first * jnp.log(sizes)) - self.anchored().log_stiffness()
        valid = require(self.free, PINNED)
        factor = _SubspaceFactor(self.precision, self.components, valid * logdet)
        return factor, jnp.sum(first, dtype=self.dtype)

    def logdet(self) -> Scalar:
        return self.density()[0].logdet()

    def plan(self) -> str:
        return f"anchors and centres each component; {self.precision.plan()}"


class _Anchored(NamedTuple):
    """The covariance as `P B Pᵀ`, where B inverts the precision of the active nodes.

    `P = I − share 1ᵀ` takes a component's sum away: evenly if it floats, and if not in
    proportion to `response = B 1`, which is conditioning on that sum.
    """

    cov: Intrinsic
    factor: SparseFactor
    response: Vector
    share: Vector
    weight: Vector

    def solve(self, rhs: Columns) -> Columns:
        return self.factor.solve(self.cov.active[:, None] * rhs)

    def centre(self, x: Columns) -> Columns:
        return x - self.share[:, None] * self.cov.components.total(x)

    def log_stiffness(self) -> Scalar:
        """`−2 log ∫ exp(−energy / 2) Π δ(component sum) dx`, without its 2π's."""
        powers = self.cov.components.first * (1 + self.cov.floating)
        return self.factor.logdet() + jnp.sum(powers * jnp.log(self.weight))


class _SubspaceFactor(Factor):
    """The pseudo-inverse and pseudo-determinant of an intrinsic covariance."""

    precision: Sparse
    components: Components
    log_volume: Scalar

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.precision.in_structure()

    def solve(self, rhs: Columns) -> Columns:
        force = self.precision.matmul(rhs - self.components.mean(rhs))
        return force - self.components.mean(force)

    def logdet(self) -> Scalar:
        return self.log_volume


@rules.updates.register(Intrinsic, priority=20)
def _update(prior: Intrinsic, evidence: Evidence) -> Update | None:
    """Noisy readings add to the diagonal, and exact ones pin their nodes."""
    readings = pooled(evidence)
    if readings is None:
        return None
    data, components = readings.evidence, prior.components
    value, exact = data.residual, data.seen & (readings.variance == 0)
    noisy = data.seen & ~exact
    variance = jnp.where(noisy, readings.variance, 1)
    weight, pins = noisy / variance, (exact & prior.free) * value
    cov = Intrinsic(
        prior.precision.plus_diagonal(weight),
        components,
        prior.free & ~exact,
        prior.floating & ~components.any(data.seen),
    )
    field = cov.anchored()
    force = (weight * value)[:, None] - prior.precision.matmul(pins[:, None])
    shift = field.centre(pins[:, None] + field.solve(force))[:, 0]
    slack = components.any(cov.free)

    def posterior() -> tuple[Vector, Operator]:
        rounding = 64 * epsilon(value.dtype) * data.size
        agrees = (jnp.abs(value) <= rounding) | prior.free | ~exact
        balanced = jnp.abs(components.total(pins)) <= components.total(rounding)
        return require(agrees & (balanced | slack), CONTRADICTION) * shift, cov

    def log_evidence() -> Scalar:
        valid = require((prior.free & slack) | ~exact, PINNED)
        misfit = jnp.sum(weight * (value - shift) ** 2 + jnp.log(variance))
        energy = jnp.sum(shift * prior.precision.matmul(shift[:, None])[:, 0])
        volume = field.log_stiffness() - prior.anchored().log_stiffness()
        density = -0.5 * (misfit + energy + volume + data.count * LOG_2PI)
        return valid * density + readings.log_remainder()

    return Update(posterior, log_evidence)


@rules.divergences.register(Intrinsic, Intrinsic, priority=20)
def _divergence(p: Intrinsic, q: Intrinsic) -> Scalar:
    valid = require(p.components.label == q.components.label, DIFFERENT_SUBSPACES)
    field, mask = p.anchored(), Mask(p.active)
    trace = rules.solve_traces(p.precision.masked(mask), q.precision.masked(mask))
    pull = q.precision.matmul(field.share[:, None])[:, 0]
    centring = field.share * p.components.total(field.response) - 2 * field.response
    trace += jnp.sum(pull * centring) - jnp.sum(~mask.keep)
    dimension = jnp.sum(~p.components.first)
    value = 0.5 * (trace - dimension + q.logdet() - p.logdet())
    return valid * (value - jax.lax.stop_gradient(jnp.minimum(value, 0)))
