"""Fields on a graph that sum to zero on each connected component."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from ..._core import rules
from ..._core.checked import checked
from ..._core.dense import Dense
from ..._core.factor import Columns, Factor, Need, Scalar, Vector, spoiled
from ..._core.general import densified, holding, root_of_gain, times, verdict, verified
from ..._core.inputs import MatrixLike, as_square, is_operator
from ..._core.inverse import PINNED, Inverse, divisible_gain, softness
from ..._core.operator import Operator
from ..._core.refusal import (
    PRECISION,
    Guard,
    about,
    is_traced,
    require,
    unless_cancelled,
)
from ..._core.rows import Rows
from ..._core.variances import clip_variance
from ..._gaussian.constrained import difference_of_pairs, with_null_space
from ..._gaussian.evidence import CONTRADICTION, LOG_2PI, Evidence, Update
from ..._gaussian.precision_form import nudged
from ..._numerics import effort
from ..._numerics.roundoff import (
    agreement,
    epsilon,
    positive_or_one,
    raised_to,
)
from .components import Components, Groups, count_groups
from .flatten import if_sparse
from .indexing import take
from .operator import Sparse

NOT_LAPLACIAN = (
    "`Q` is not a Laplacian: its rows must sum to zero, and hold no NaN or infinity. "
    "For a field with a ground, use `inv(Q)`."
)
DIFFERENT_SUBSPACES = "The two fields have different connected components."


def intrinsic(Q: MatrixLike, *, null_space: MatrixLike | None = None) -> Operator:
    """The covariance `Q⁺` of a field that has no part in the null space of `Q`.

    For a Laplacian that is the ICAR prior, which sums to zero on each component. An
    isolated node is zero. There is no jitter: one node of each component is pinned and
    the field is then centred, at the cost of one sparse factorisation. With c
    components, `log_prob` is the density of the centred `x − loc` in n − c dimensions,
    and `logdet` is `−log pdet Q`.

    Args:
        Q: A symmetric n × n matrix whose rows sum to zero, as from `graph_precision`.
            With `null_space`, any semidefinite matrix.
        null_space: `(n, k)` independent columns that span all of it, such as `[1, t]`
            for a random walk of second order. They take the place of the components.
            Add `flat(null_space)` to the result for the improper prior.

    Examples:
        >>> import schurx as sx
        >>> cov = sx.intrinsic(sx.graph_precision([[0, 1], [1, 2]]))
        >>> (9 * sx.variance(cov)).round(6).tolist()
        [5.0, 2.0, 5.0]
    """
    if null_space is not None:
        return with_null_space(Q, null_space)
    matrix = as_square(Q if is_operator(Q) or is_traced(Q) else Sparse(Q), "Q")
    if not isinstance(matrix, Sparse):
        sparse = if_sparse(lambda: Sparse(matrix))
        matrix = sparse or Sparse(Dense(densified(matrix)))
    return _intrinsic(matrix, *count_groups(matrix))


@checked
def _intrinsic(laplacian: Sparse, number: int, exact: bool) -> Operator:
    everywhere, one = jnp.ones(laplacian.shape[0], bool), jnp.ones((), laplacian.dtype)
    components = Components.of(laplacian)
    field = Intrinsic(
        laplacian, components, everywhere, everywhere, one, Groups(number, exact)
    )
    return field._guarded(field.verify(Need.SYMMETRIC, Rows(len(everywhere))))


class Intrinsic(Operator):
    """`gain` times the covariance of the energy `xᵀ precision x`, with zero sums.

    Nodes outside `free` are known exactly. A component is `floating` until it has a
    reading, and until then its precision is singular.
    """

    precision: Sparse
    components: Components
    free: Bool[Array, " n"]
    floating: Bool[Array, " n"]
    gain: Scalar
    groups: Groups = eqx.field(static=True)
    _on_a_subspace = True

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

    def _verify_laplacian(self) -> Guard:
        """Nothing else vouches for the components, or for which of them float."""
        Q, label = jax.lax.stop_gradient(self.precision), self.components.label
        ones = jnp.ones((self.shape[0], 1), self.dtype)
        terms = np.bincount(Q.pattern.rows, minlength=self.shape[0])[:, None]
        size = Q.with_values(jnp.abs(Q.values)).matmul(ones)
        balanced = jnp.abs(Q.matmul(ones)) <= 16 * epsilon(self.dtype) * terms * size
        i, j = Q.indices
        apart = jnp.all((take(label, i) == take(label, j)) | (Q.values == 0))
        return require(apart & (balanced[:, 0] | ~self.floating), NOT_LAPLACIAN)

    def verify(self, need: Need, rows: Rows) -> Guard:
        with about(PRECISION):
            valid = self._verify_laplacian() * verified(self.precision, need)
        return valid * verdict(need, True, lambda: self.gain >= 0)

    def without_gain(self) -> "Intrinsic":
        """The same covariance, with a gain of zero as a negligible one."""
        gain = divisible_gain(self.gain)
        return self.replace(
            precision=self.precision.scaled(1 / gain), gain=jnp.ones_like(gain)
        )

    def anchored(self) -> "_Anchored":
        return effort.once((self,), self._anchor)

    def _anchor(self) -> "_Anchored":
        active = self.active
        part = self.precision.masked(Rows(len(active), None, active))
        with about(PRECISION):
            factor = spoiled(part.factor(Need.DEFINITE), self._verify_laplacian())
        response = factor.solve(active[:, None].astype(self.dtype))[:, 0]
        direction = jnp.where(self.floating, 1, response)
        weight = positive_or_one(self.components.total(direction))
        return _Anchored(self, factor, response, direction / weight, weight)

    def transpose(self) -> Operator:
        return self

    def matmul(self, x: Columns) -> Columns:
        field = self.anchored()
        pulled = x - self.components.total(field.share[:, None] * x)
        return self.gain * field.centre(field.solve(pulled))

    def diagonal(self) -> Vector:
        field = self.anchored()
        own = self.active * field.factor.inverse_diagonal()
        common = field.share**2 * self.components.total(field.response)
        variances = own - 2 * field.share * field.response + common
        valid = unless_cancelled(variances, own + common)
        return valid * self.gain * clip_variance(variances, own + common)

    def _pairs(self, rows: Array, columns: Array) -> Vector:
        field, active = self.anchored(), Rows(self.shape[0], None, self.active)
        part = holding(self.precision.masked(active), field.factor)
        own = Inverse(part, active, None, True)._pairs(rows, columns)
        share, response, label = field.share, field.response, self.components.label
        together = label[rows] == label[columns]
        common = share[rows] * share[columns] * self.components.total(response)[rows]
        removed = share[rows] * response[columns] + response[rows] * share[columns]
        found = difference_of_pairs(own + common, removed, rows == columns)
        return self.gain * together * found

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        field = self.anchored()
        anchored = field.factor.draw_inverse(key, count)
        assert anchored is not None
        draws = field.centre(self.active[:, None] * anchored)
        return root_of_gain(self.gain) * draws

    def scaled(self, scalar: Scalar) -> Operator:
        return self.replace(gain=scalar * self.gain)

    def _guarded(self, valid: Guard) -> Operator:
        return self.replace(gain=valid * self.gain)

    def _has_cheap_diagonal(self) -> bool:
        return False

    def factor(self, need: Need) -> "_SubspaceFactor":
        field, first = self.without_gain(), self.components.first
        sizes = self.components.total(jnp.ones(self.shape[0], self.dtype))
        logdet = jnp.sum(first * jnp.log(sizes)) - field.anchored().log_stiffness()
        valid = require(self.free & (self.gain != 0), PINNED)
        return _SubspaceFactor(field.precision, self.components, valid * logdet)

    def plan(self) -> str:
        return f"anchors and centres each component; {self.precision.plan()}"


class _Anchored(NamedTuple):
    """The covariance as `P B Pᵀ`, where B inverts the precision of the active nodes.

    `P = I − share 1ᵀ` takes a component's sum away: evenly if it floats, and if not in
    proportion to `response = B 1`, which is conditioning on that sum.
    """

    cov: Intrinsic
    factor: Factor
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
    log_determinant: Scalar

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.precision.in_structure()

    def solve(self, rhs: Columns) -> Columns:
        force = self.precision.matmul(rhs - self.components.mean(rhs))
        return force - self.components.mean(force)

    def logdet(self) -> Scalar:
        return self.log_determinant

    def inverse_diagonal(self) -> Vector:
        ones = jnp.ones(self.diagonal_like.shape, self.diagonal_like.dtype)
        sums, mean = times(self.precision, ones), self.components.mean
        centring = (mean(sums) - 2 * sums) / self.components.total(ones)
        return self.precision.diagonal() + centring

    def null_part(self, x: Columns) -> Columns:
        return self.components.mean(x)

    def nullity(self) -> Scalar:
        return jnp.sum(self.components.first, dtype=self.precision.dtype)


@rules.updates.register(Intrinsic, priority=20)
def _update(given: Intrinsic, evidence: Evidence) -> Update | None:
    """Noisy readings add to the diagonal, and exact ones pin their nodes."""
    data = evidence.by_variable()
    if data is None or data.variances is None:
        return None
    prior, components = given.without_gain(), given.components
    noise = nudged(data.variances, softness(prior.precision))
    value, exact = data.residual, data.seen & (noise == 0)
    noisy = data.seen & ~exact
    variance = jnp.where(noisy, noise, 1)
    weight, pins = noisy / variance, (exact & prior.free) * value
    cov = Intrinsic(
        prior.precision.plus_diagonal(weight),
        components,
        prior.free & ~exact,
        prior.floating & ~components.any(data.seen),
        prior.gain,
        prior.groups,
    )
    field = cov.anchored()
    force = (weight * value)[:, None] - prior.precision.matmul(pins[:, None])
    shift = field.centre(pins[:, None] + field.solve(force))[:, 0]
    slack = components.any(cov.free)

    def posterior() -> tuple[Vector, Operator]:
        rounding = agreement(data.size)
        agrees = (jnp.abs(value) <= rounding) | prior.free | ~exact
        balanced = jnp.abs(components.total(pins)) <= components.total(rounding)
        return require(agrees & (balanced | slack), CONTRADICTION) * shift, cov

    def log_evidence() -> Scalar:
        valid = require((prior.free & slack) | ~exact, PINNED)
        misfit = jnp.sum(weight * (value - shift) ** 2 + jnp.log(variance))
        energy = jnp.sum(shift * times(prior.precision, shift))
        volume = field.log_stiffness() - prior.anchored().log_stiffness()
        density = -0.5 * (misfit + energy + volume + data.count * LOG_2PI)
        return valid * density

    return Update(posterior, log_evidence)


@rules.divergences.register(Intrinsic, Intrinsic, priority=20)
def _divergence(p: Intrinsic, q: Intrinsic) -> Scalar:
    valid = require(p.components.label == q.components.label, DIFFERENT_SUBSPACES)
    volume = q.factor(Need.DEFINITE).logdet() - p.factor(Need.DEFINITE).logdet()
    p, q = p.without_gain(), q.without_gain()
    field, mask = p.anchored(), Rows(p.shape[0], None, p.active)
    trace = rules.solve_traces(p.precision.masked(mask), q.precision.masked(mask))
    pull = times(q.precision, field.share)
    centring = field.share * p.components.total(field.response) - 2 * field.response
    trace += jnp.sum(pull * centring) - jnp.sum(~p.active)
    dimension = jnp.sum(~p.components.first)
    return valid * raised_to(0.5 * (trace - dimension + volume), 0)
