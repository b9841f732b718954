"""Negative weights, which no noise can stand for: `Σ⁻¹` becomes `Σ⁻¹ − Hᵀ E H`.

A precision absorbs any number of them in its entries, and so does whatever is a few
corrections away from one.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._core.algebra import guarded
from .._core.dense_factor import CholeskyFactor
from .._core.diagonal import Diagonal
from .._core.factor import Columns, Need, Scalar
from .._core.flat import Flat
from .._core.general import flattened, holding
from .._core.inverse import Inverse, precision_factor
from .._core.low_rank import LowRankUpdate
from .._core.module import Module
from .._core.operator import Operator
from .._core.products import Congruence, congruence, multiply
from .._core.refusal import is_diagnosing, passes, require
from .._core.rules import Rules
from .._numerics import dense, roundoff
from .._numerics.dense import matmul
from .constrained import Constrained
from .evidence import Readings
from .precision_form import informed
from .rewritten import Rewritten

T = TypeVar("T")

NOT_A_MAXIMUM = (
    "The search ended where the log posterior is level but is not at a maximum, so "
    "there is no Gaussian approximation. Give a `start` that breaks the symmetry."
)


def is_urgent(share: Readings) -> Bool[Array, " m"]:
    """A saturated likelihood has any number of weights that are only round-off."""
    return share > 64 * roundoff.epsilon(share.dtype)


class Excess(Module):
    """What is to be taken from the weight of each row of a design."""

    design: Operator
    amounts: Readings
    urgency: Readings
    """The amount or its derivative, as a share of the largest that any weight has."""
    room: int = eqx.field(static=True)
    """How many rows a low rank can take."""
    expected: bool = eqx.field(static=True)
    """Whether some are known to need it. A traced call only provides for them."""

    def force(self, x: Columns) -> Columns:
        return self.design.transpose().matmul(
            self.amounts[:, None] * self.design.matmul(x)
        )

    def finite_part(self, cov: Operator) -> Operator:
        """A flat direction has no weight to lose."""
        if not isinstance(cov, Flat):
            return cov
        reached = cov.directions.through(self.design).reached()
        valid = require(~(reached & (self.amounts > 0)), NOT_A_MAXIMUM)
        return guarded(cov.finite, valid)


class Absorbed(NamedTuple):
    cov: Operator
    """It may hold a factor, and must not leave this call."""
    growth: Scalar
    """Of the log-determinant."""


absorptions = Rules()
"""`(cov, Excess)` to `Absorbed`, at a cost that the number of rows does not change."""


def at_a_maximum(factorise: Callable[[], T]) -> T:
    """A factor, whose failure is explained as the search's."""
    if is_diagnosing():
        require(passes(lambda: factorise().logdet()), NOT_A_MAXIMUM)  # type: ignore[attr-defined]
    return factorise()


def in_its_entries(cov: Operator, excess: Excess) -> Inverse | None:
    """An update leaves a precision with a gain of 0 or 1, if it has any."""
    if not isinstance(cov, Inverse):
        return None
    total = informed(cov.precision, excess.design, Diagonal(-excess.amounts))
    kept = (x for x in (total, flattened(total)) if type(x) is type(cov.precision))
    return next((cov.replace(precision=x.promised()) for x in kept), None)


@absorptions.register(Inverse)
def _(cov: Inverse, excess: Excess) -> Absorbed | None:
    wider = in_its_entries(cov, excess)
    if wider is None:
        return None
    matrix = wider.free_precision()
    factor = at_a_maximum(lambda: precision_factor(matrix))
    growth = precision_factor(cov.free_precision()).logdet() - factor.logdet()
    return Absorbed(wider.replace(precision=holding(matrix, factor)), growth)


@absorptions.register(Constrained)
def _(cov: Constrained, excess: Excess) -> Absorbed | None:
    field = absorptions(cov.field, excess)
    if field is None:
        return None
    wider = cov.replace(field=field.cov, responses=None).solved()
    volume = at_a_maximum(wider.corrections).logdet() - cov.corrections().logdet()
    return Absorbed(wider, field.growth - volume)


@absorptions.register(LowRankUpdate)
def _(cov: LowRankUpdate, excess: Excess) -> Absorbed | None:
    """The base is the covariance given the coefficients of the columns."""
    base = absorptions(cov.base, excess) if cov.positive and not cov.full_core else None
    if base is None:
        return None
    columns = cov.U * jnp.sqrt(cov.d)
    forces = excess.force(columns)
    moved = columns + base.cov.matmul(forces)
    precision = dense.add_diagonal(-dense.symmetrize(matmul(forces.T, moved)), 1)
    unit = jnp.ones(cov.rank, cov.dtype)
    factor = at_a_maximum(lambda: CholeskyFactor.of(precision, unit, Need.DEFINITE))
    wider = LowRankUpdate(base.cov, factor.whiten(moved.T).T)
    return Absorbed(wider, base.growth - factor.logdet())


@absorptions.register(Congruence)
def _(cov: Congruence, excess: Excess) -> Absorbed | None:
    design = multiply(excess.design, cov.transform)
    inner = absorptions(cov.cov, dataclasses.replace(excess, design=design))
    return inner and inner._replace(cov=congruence(cov.transform, inner.cov))


@absorptions.register(Rewritten)
def _(cov: Rewritten, excess: Excess) -> Absorbed | None:
    written = cov._written()
    return written and absorptions(written, excess)


@absorptions.register(Flat)
def _(cov: Flat, excess: Excess) -> Absorbed | None:
    return absorptions(excess.finite_part(cov), excess)
