"""The pseudo-inverse of a precision whose null space N is given.

Springs on k well-chosen variables make the precision definite, and keep its structure.
Two corrections of rank k then impose `Nᵀ x = 0` and take the springs away. They commute
with any update, so a posterior is the same corrections of an updated field.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._core import rules
from .._core.algebra import add, guarded, scale
from .._core.checked import checked
from .._core.dense_factor import CholeskyFactor
from .._core.diagonal import Diagonal
from .._core.directions import Directions
from .._core.factor import Columns, Factor, Need, Scalar, Vector, frozen, without_jitter
from .._core.flat import as_directions
from .._core.general import factor_of, root_of_gain, verdict, verified
from .._core.inputs import MatrixLike, as_covariance, common_dtype
from .._core.inverse import PINNED, Inverse, divisible_gain
from .._core.operator import Operator
from .._core.refusal import (
    PRECISION,
    Guard,
    about,
    guard_of,
    require,
    require_finite,
    unless_cancelled,
)
from .._core.rows import Rows
from .._core.trend import Orthonormal, Trend
from .._core.variances import clip_variance
from .._numerics import dense, effort, lapack, roundoff, white
from .._numerics.dense import matmul
from .evidence import CONTRADICTION, Evidence, Update
from .update import update

NOT_NULL = "`Q` times `null_space` is not zero, so that is not its null space."
DEPENDENT = "The columns of `null_space` are not independent."


def with_null_space(Q: MatrixLike, null_space: MatrixLike) -> Operator:
    dtype = common_dtype(Q, null_space)
    precision = as_covariance(Q, "Q", dtype)
    n = precision.shape[0]
    directions = as_directions(null_space, "null_space", dtype, n)
    if directions.columns.shape[1] > n:
        raise ValueError(DEPENDENT)
    return _with_null_space(precision.replace(), directions)[1]


@checked
def _with_null_space(Q: Operator, null_space: Directions) -> tuple[Scalar, Operator]:
    given, (n, k) = null_space.values, null_space.columns.shape
    valid = require_finite(given, "null_space")
    grading = Trend.of(null_space)
    valid *= grading.valid * require(grading.live, DEPENDENT)
    basis = Orthonormal.of(given, grading.steps[0])(given)
    # The springs go where the null space is largest, and differs most.
    anchors = Rows(n, lapack.lu(basis)[1][:k].astype(jnp.int32))
    stiffness = roundoff.positive_or_one(anchors.take(Q.diagonal()))
    held = add(Q, Diagonal(anchors.spread(stiffness), None, True)).promised()
    one = jnp.ones((), Q.dtype)
    cov = Constrained(Inverse(held, None, None, True), basis, anchors, stiffness, one)
    with about(PRECISION):
        valid *= verified(Q, Need.SYMMETRIC) * _verify_null(frozen(Q), basis)
    return jnp.asarray(valid, Q.dtype), cov._guarded(valid)


def _verify_null(Q: Operator, basis: Columns) -> Guard:
    unit, basis = jnp.sqrt(Q.magnitude())[:, None], lax.stop_gradient(basis)
    terms = unit * jnp.max(unit * jnp.abs(basis), axis=0)
    bound = roundoff.leeway(Q.dtype) * terms
    return require(jnp.abs(Q.matmul(basis)) <= bound, NOT_NULL)


def difference_of_pairs(terms: Vector, removed: Vector, own: Array) -> Vector:
    """Entries of a covariance. Its `own` variances show if digits have cancelled."""
    found = terms - removed
    return unless_cancelled(own * found, own * terms) * found


class _Corrections(NamedTuple):
    """The covariance is `field − removed removedᵀ + added addedᵀ`."""

    cov: "Constrained"
    field: Operator
    constraint: CholeskyFactor
    """Of `Nᵀ field N`."""
    removed: Columns
    slack: CholeskyFactor
    """Of the springs' variances, less those of their anchors given the constraint."""
    added: Columns

    def move(self, x: Columns) -> tuple[Columns, Float[Array, " c"]]:
        """The field's means as those of the whole, and what that adds to a distance."""
        off = self.constraint.whiten(matmul(self.cov.basis.T, x))
        x = x - matmul(self.removed, off)
        pull = self.slack.whiten(self.cov.anchors.take(x))
        return x + matmul(self.added, pull), jnp.sum(off**2 - pull**2, axis=0)

    def logdet(self) -> Scalar:
        springs = jnp.sum(jnp.log(self.cov.stiffness))
        return without_jitter(self.constraint).logdet() + self.slack.logdet() + springs


class Constrained(Operator):
    """`gain` times a `field`, given `basisᵀ x = 0`, less the springs on `anchors`."""

    field: Operator
    basis: Columns
    """Orthonormal."""
    anchors: Rows
    stiffness: Float[Array, " k"]
    gain: Scalar
    responses: Columns | None = None
    """`field` times the basis and the anchors' axes, for the length of one call."""
    _on_a_subspace = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.field.shape

    @property
    def dtype(self) -> np.dtype:
        return self.field.dtype

    @property
    def semidefinite(self) -> bool:
        return True

    def corrections(self) -> _Corrections:
        return effort.once((self,), self._find_corrections)

    def solved(self) -> "Constrained":
        """This with its factor and its solves at hand, for the rest of this call."""
        if self.responses is not None:
            return self
        field, k = self.field, len(self.anchors)
        field = field.factorised() if isinstance(field, Inverse) else field
        units = self.anchors.spread(jnp.eye(k, dtype=self.dtype))
        responses = field.matmul(jnp.hstack([self.basis, units]))
        return self.replace(field=field, responses=responses)

    def _find_corrections(self) -> _Corrections:
        solved = self.solved()
        field, (pushed, held) = solved.field, jnp.split(solved.responses, 2, 1)  # type: ignore[arg-type]
        gram = dense.symmetrize(matmul(self.basis.T, pushed))
        constraint = CholeskyFactor.of(gram, dense.diagonal(gram), Need.SEMIDEFINITE)
        removed = constraint.whiten(pushed.T).T
        held -= matmul(removed, self.anchors.take(removed).T)
        own = 1 / self.stiffness
        left = dense.add_diagonal(-dense.symmetrize(self.anchors.take(held)), own)
        with about(PRECISION):
            slack = CholeskyFactor.of(left, own, Need.DEFINITE)
        return _Corrections(
            self, field, constraint, removed, slack, slack.whiten(held.T).T
        )

    def without_gain(self) -> "Constrained":
        """The same covariance, with a gain of zero as a negligible one."""
        gain = divisible_gain(self.gain)
        return self.replace(
            field=scale(self.field, gain).promised(),
            stiffness=self.stiffness / gain,
            gain=jnp.ones_like(gain),
            responses=None,
        )

    def transpose(self) -> Operator:
        return self

    def matmul(self, x: Columns) -> Columns:
        parts = self.corrections()
        return self.gain * parts.move(parts.field.matmul(x))[0]

    def diagonal(self) -> Vector:
        parts = self.corrections()
        terms = parts.field.diagonal() + jnp.sum(parts.added**2, axis=1)
        variances = terms - jnp.sum(parts.removed**2, axis=1)
        valid = unless_cancelled(variances, terms)
        return valid * self.gain * clip_variance(variances, terms)

    def _pairs(self, rows: Array, columns: Array) -> Vector:
        parts = self.corrections()
        added, removed = (
            jnp.sum(x[rows] * x[columns], axis=1) for x in (parts.added, parts.removed)
        )
        terms = parts.field._pairs(rows, columns) + added
        return self.gain * difference_of_pairs(terms, removed, rows == columns)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        parts, (field_key, own_key) = self.corrections(), white.split(key)
        draws = parts.field.draw(field_key, count)
        draws -= matmul(
            parts.removed, parts.constraint.whiten(matmul(self.basis.T, draws))
        )
        draws += matmul(parts.added, parts.slack.white(own_key, count))
        return root_of_gain(self.gain) * draws

    def scaled(self, scalar: Scalar) -> Operator:
        return self.replace(gain=scalar * self.gain)

    def _guarded(self, valid: Guard) -> Operator:
        return self.replace(gain=valid * self.gain)

    def verify(self, need: Need, rows: Rows) -> Guard:
        valid = verified(self.field, need) * guard_of(self.gain)
        return valid * verdict(need, True, lambda: self.gain >= 0)

    def factor(self, need: Need) -> Factor:
        cov = self.without_gain()
        valid = require(self.gain != 0, PINNED)
        return _SubspaceFactor(cov, factor_of(cov.field, Need.DEFINITE), valid)

    def plan(self) -> str:
        k = len(self.anchors)
        return (
            f"{k} springs and {k} constraints, at {2 * k} solves; {self.field.plan()}"
        )

    def _has_cheap_diagonal(self) -> bool:
        return False


class _SubspaceFactor(Factor):
    """The pseudo-inverse and pseudo-determinant."""

    cov: Constrained
    field: Factor
    valid: Scalar

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.cov.in_structure()

    def _force(self, x: Columns) -> Columns:
        anchors, stiffness = self.cov.anchors, self.cov.stiffness[:, None]
        return self.field.solve(x) - anchors.spread(stiffness * anchors.take(x))

    def null_part(self, x: Columns) -> Columns:
        return matmul(self.cov.basis, matmul(self.cov.basis.T, x))

    def solve(self, rhs: Columns) -> Columns:
        force = self._force(rhs - self.null_part(rhs))
        return self.valid * (force - self.null_part(force))

    def logdet(self) -> Scalar:
        return self.valid * (self.field.logdet() - self.cov.corrections().logdet())

    def inverse_diagonal(self) -> Vector:
        cov = self.cov
        own = self.field.inverse_diagonal() - cov.anchors.spread(cov.stiffness)
        force = self._force(cov.basis)
        centring = jnp.sum(cov.basis * (self.null_part(force) - 2 * force), axis=1)
        return self.valid * (own + centring)

    def nullity(self) -> Scalar:
        return jnp.asarray(len(self.cov.anchors), self.cov.dtype)


@rules.updates.register(Constrained, priority=20)
def _update(given: Constrained, evidence: Evidence) -> Update:
    prior = given.without_gain()
    return under_constraints(prior, update(prior.field, evidence), evidence)


def under_constraints(
    prior: Constrained, inner: Update, evidence: Evidence, *, keep_factor: bool = False
) -> Update:
    """The update of a prior with no gain, given that of its field."""
    start, field = inner.posterior()
    cov = prior.replace(field=field)
    cov = cov.solved() if keep_factor else cov
    shift, distance = cov.corrections().move(start[:, None])

    def posterior() -> tuple[Vector, Operator]:
        # Exact readings may leave too few variables to meet the constraint.
        off, size = matmul(cov.basis.T, shift), jnp.linalg.norm(evidence.size)
        size = size + jnp.linalg.norm(start)
        valid = require(
            ~(jnp.abs(off) > roundoff.leeway(off.dtype) * size), CONTRADICTION
        )
        return valid * shift[:, 0], guarded(cov, valid * guard_of(shift))

    def log_evidence() -> Scalar:
        growth = cov.corrections().logdet() - prior.corrections().logdet()
        return inner.log_evidence() - 0.5 * (distance[0] + growth)

    return Update(posterior, log_evidence)
