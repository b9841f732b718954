"""A covariance in precision form, with the pins and constraints that make it exact."""

import dataclasses
import functools

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._core.algebra import Scaled, guarded, scale
from ..._core.dense import Dense
from ..._core.diagonal import Diagonal
from ..._core.factor import Columns, Need, Vector
from ..._core.general import densified, factor_of
from ..._core.inverse import Inverse, divisible_gain
from ..._core.operator import Operator
from ..._core.refusal import (
    about,
    require,
)
from ..._core.restriction import masked
from ..._core.rows import Rows
from ..._gaussian.constrained import Constrained
from ..._gaussian.precision_form import nudged
from ..._numerics import dense, roundoff, sizes
from .operator import NotSparse, at_most
from .zero_sum import Intrinsic

CUT = (
    "Weights of zero cut the graph of an `intrinsic` field into more components than "
    "were known before tracing. Leave those edges out."
)


class Field(eqx.Module):
    """The energy `xᵀ held x` less its springs, on the free x with `basisᵀ x = 0`."""

    held: Operator
    """The precision plus the springs, with the identity at the pins."""
    free: Bool[Array, " n"] | None
    basis: Columns
    """Orthonormal."""
    anchors: Int[Array, " k"]
    stiffness: Float[Array, " k"]
    """Of the springs on the anchors, which hold what only the constraints would."""
    absent: Bool[Array, " n"] | None = None
    """Variables that are flat, since their precision is 0. In `held` it is 1."""
    doubtful: bool = eqx.field(static=True, default=False)
    """Whether the values of a valid covariance may turn out to have no such form."""

    @classmethod
    def of(
        cls,
        held: Operator,
        free: Array | None = None,
        absent: Array | None = None,
        doubtful: bool = False,
    ) -> "Field":
        """With no constraints."""
        none = jnp.zeros((held.shape[0], 0), held.dtype)
        anchors = jnp.zeros(0, jnp.int32)
        return cls(held, free, none, anchors, none.sum(0), absent, doubtful)

    @property
    def count(self) -> int:
        return self.basis.shape[-1]

    def flags(self) -> Bool[Array, " n"]:
        return Rows(self.held.shape[0], None, self.free).flags()

    def cov(self, held: Operator) -> Operator:
        """The covariance, given `held` in some other form."""
        n, one = held.shape[0], jnp.ones((), held.dtype)
        free = None if self.free is None else Rows(n, None, self.free)
        inner = Inverse(held, free, None, True)
        springs = Rows(n, self.anchors), self.stiffness
        return Constrained(inner, self.basis, *springs, one) if self.count else inner

    def springs(self) -> Vector:
        """What `held` adds to the diagonal of the precision."""
        springs = Rows(self.held.shape[0], self.anchors).spread(self.stiffness)
        return springs if self.absent is None else springs + self.absent


def with_few_constraints(n: int, count: int, most: int) -> None:
    """Dense columns take less room than entries, which have indices."""
    at_most(n * count, 4 * most)


def _with_a_slope_at_zero(variances: Vector) -> Vector:
    """A variance of zero is a pin, unless a derivative passes through it."""
    return nudged(variances, roundoff.units_of(lax.stop_gradient(variances)))


@functools.singledispatch
def as_field(cov: Operator, most: int) -> Field:
    """Raises `NotSparse` unless the precision has a structure or few entries."""
    n = cov.shape[0]
    if not (sizes.is_small(n) or isinstance(cov, Dense)) or cov._on_a_subspace:
        raise NotSparse(f"{type(cov).__name__} has no sparse precision.")
    at_most(n * n, most)
    matrix = densified(cov)
    own = dense.diagonal(matrix)
    variances = _with_a_slope_at_zero(own)
    free = variances != 0
    part = masked(Dense(matrix, True, variances - own), Rows(n, None, free))
    with about("covariance"):
        precision = factor_of(part, Need.DEFINITE).solve(jnp.eye(n, dtype=cov.dtype))
    return Field.of(Dense(dense.symmetrize(precision), True), free, None, True)


@as_field.register
def _(cov: Diagonal, most: int) -> Field:
    variances = _with_a_slope_at_zero(cov.diagonal())
    precision = 1 / jnp.where(variances == 0, 1, variances)
    return Field.of(Diagonal(precision, None, True), variances != 0)


@as_field.register
def _(cov: Scaled, most: int) -> Field:
    field = as_field(cov.parent, most)
    gain = divisible_gain(cov.scalar)
    if field.absent is not None:
        raise NotSparse("A multiple of a flat variable is not scaled.")
    held = masked(scale(field.held, 1 / gain), Rows(cov.shape[0], None, field.free))
    return dataclasses.replace(field, held=held, stiffness=field.stiffness / gain)


@functools.singledispatch
def from_precision(precision: Operator, most: int) -> Field:
    """The field of `inv(precision)`."""
    filled = Inverse(precision).filled()
    return (
        Field.of(precision) if filled is None else Field.of(filled[0], None, filled[1])
    )


@as_field.register
def _(cov: Inverse, most: int) -> Field:
    cov = cov.without_gain()
    if cov.free is None:
        return from_precision(cov.precision.promised(), most)
    return Field.of(cov.free_precision(), cov.free.flags())


@as_field.register
def _(cov: Constrained, most: int) -> Field:
    cov = cov.without_gain()
    inner = as_field(cov.field, most)
    if inner.count:
        raise NotSparse("Constraints on a constrained field are not orthogonal.")
    return dataclasses.replace(
        inner, basis=cov.basis, anchors=cov.anchors.indices(), stiffness=cov.stiffness
    )


@as_field.register
def _(cov: Intrinsic, most: int) -> Field:
    """Each component is one constraint, and a node on its own is pinned."""
    cov, n = cov.without_gain(), cov.shape[0]
    components, count = cov.components, cov.groups.number
    with_few_constraints(n, count, most)
    size = components.total(jnp.ones(n, cov.dtype))
    heads = components.first & (size > 1)
    anchors = jnp.flatnonzero(heads, size=count).astype(jnp.int32)
    basis = (components.label[:, None] == anchors) * lax.rsqrt(size)[:, None]
    stiffness = roundoff.positive_or_one(cov.precision.diagonal()[anchors])
    held = cov.precision.plus_diagonal(Rows(n, anchors).spread(stiffness))
    free = cov.free & (size > 1)
    valid = require(jnp.sum(heads) == count, CUT) * cov._verify_laplacian()
    held = guarded(held.masked(Rows(n, None, free)), valid)
    return Field(held, free, basis, anchors, stiffness, None, not cov.groups.exact)
