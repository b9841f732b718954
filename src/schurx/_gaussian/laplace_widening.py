"""Negative weights, which no noise can stand for: `Σ⁻¹` becomes `Σ⁻¹ − Hᵀ E H`.

A precision takes them in its entries. Any other covariance gains the low rank
`V (I − E H V)⁻¹ E Vᵀ` with `V = Σ Hᵀ`, in a branch that runs only if there are any.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._core import rules
from .._core.algebra import guarded
from .._core.dense_factor import CholeskyFactor
from .._core.diagonal import Diagonal
from .._core.factor import Columns, Factor, Need, Scalar, Vector
from .._core.flat import Flat, moved_out
from .._core.general import factor_of, verified
from .._core.inverse import Inverse, precision_factor
from .._core.low_rank import LowRankUpdate
from .._core.module import Module
from .._core.operator import Operator, Wrapper
from .._core.refusal import (
    Guard,
    guard_of,
    is_diagnosing,
    passes,
    refuse_large_dense,
    require,
)
from .._core.rows import Rows
from .._core.zero import Zero
from .._numerics import dense, lu, roundoff, white
from .._numerics.batching import rarely
from .._numerics.dense import matmul
from .evidence import Evidence, Readings, Update
from .laplace_search import times
from .precision_form import informed
from .update import update

T = TypeVar("T")

NOT_A_MAXIMUM = (
    "The search ended where the log posterior is level but is not at a maximum, so "
    "there is no Gaussian approximation. Give a `start` that breaks the symmetry."
)
TOO_MANY = (
    "More than {} entries have negative curvature, and a solve for each would pass the "
    "limit on memory. Give the prior as a precision."
)


def only_if(needed: Bool[Array, ""], compute: Callable[[], T]) -> T:
    """`compute()` or zeros. A derivative keeps no arrays for a branch not taken."""
    traced, shapes = jax.make_jaxpr(jax.checkpoint(compute), return_shape=True)()
    found = rarely(
        needed,
        lambda: jaxpr_as_fun(traced)(),
        lambda: [jnp.zeros_like(x) for x in jax.tree.leaves(shapes)],
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), found)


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

    def force(self, x: Columns) -> Columns:
        return self.design.transpose().matmul(
            self.amounts[:, None] * self.design.matmul(x)
        )


class _LowRank(NamedTuple):
    columns: Columns
    amounts: Float[Array, " k"]
    system: Float[Array, "k k"]
    """`I − E H V`. Unlike its symmetric form, it is smooth where an amount is zero."""
    frozen: lu.Factors
    symmetric: CholeskyFactor
    valid: Guard

    @classmethod
    def of(
        cls, cov: Operator, excess: Excess, forces: Columns
    ) -> tuple["_LowRank", Columns]:
        """Also `cov forces`, which shares the factorisation."""
        design, amounts = excess.design, excess.amounts
        urgency = lax.stop_gradient(excess.urgency)
        index = jnp.argsort(-urgency)[: excess.room]
        rows = Rows(len(amounts), index, urgency[index] > 0)
        taken = rows.mask().flags() | ~is_urgent(urgency)
        valid = require(taken, TOO_MANY.format(excess.room))
        if isinstance(cov, Flat):
            reached = cov.directions.through(design).reached()
            valid *= require(~(reached & (amounts > 0)), NOT_A_MAXIMUM)
            cov = cov.finite

        shape = max(design.shape), len(rows)
        refuse_large_dense(shape, cov.dtype, "A solve for each negative weight")
        units = rows.spread(jnp.eye(len(rows), dtype=cov.dtype))
        both = cov.matmul(jnp.hstack([design.transpose().matmul(units), forces]))
        columns, moved = jnp.split(both, [len(rows)], axis=1)
        read, amounts = rows.take(design.matmul(columns)), rows.take(amounts)
        read, root = dense.symmetrize(read), roundoff.safe_sqrt(amounts)
        system = dense.add_diagonal(-amounts[:, None] * read, 1)
        scaled = dense.add_diagonal(-root[:, None] * read * root, 1)
        symmetric = _at_a_maximum(
            lambda: CholeskyFactor.of(scaled, jnp.ones_like(root), Need.DEFINITE)
        )
        frozen = lu.factorise(lax.stop_gradient(system))
        valid *= symmetric.valid
        return cls(columns, amounts, system, frozen, symmetric, valid), moved

    def term(self) -> Operator:
        core = lu.solve(self.system, self.frozen, jnp.diag(self.amounts))
        zero = Zero(len(self.columns), core.dtype)
        return LowRankUpdate(zero, self.columns, self.valid * dense.symmetrize(core))

    def draw(self, numbers: Float[Array, "k count"]) -> Columns:
        spread = dense.solve_lower(self.symmetric.lower, numbers, transpose=True)
        root = self.valid * roundoff.safe_sqrt(self.amounts)
        return matmul(self.columns, root[:, None] * spread)

    def growth(self) -> Scalar:
        return -self.valid * lu.logdet(self.system, self.frozen)


def _at_a_maximum(factorise: Callable[[], T]) -> T:
    if is_diagnosing():
        require(passes(lambda: factorise().logdet()), NOT_A_MAXIMUM)  # type: ignore[attr-defined]
    return factorise()


class Widened(Wrapper):
    """The covariance whose precision is the parent's, less an excess."""

    excess: Excess

    @property
    def semidefinite(self) -> bool:
        return True

    @property
    def _on_a_subspace(self) -> bool:  # type: ignore[override]
        return self.parent._on_a_subspace

    def _added(self, read: Callable[[_LowRank], Array]) -> Array:
        none = jnp.zeros((self.shape[0], 0), self.dtype)
        return only_if(
            jnp.any(self.excess.urgency > 0),
            lambda: read(_LowRank.of(self.parent, self.excess, none)[0]),
        )

    def _read(self, read: Callable[[Operator], Array]) -> Array:
        return read(self.parent) + self._added(lambda low: read(low.term()))

    def matmul(self, x: Columns) -> Columns:
        return self._read(lambda part: part.matmul(x))

    def transpose(self) -> Operator:
        return self

    def diagonal(self) -> Vector:
        return self._read(lambda part: part.diagonal())

    def magnitude(self) -> Vector:
        return self.parent.magnitude()

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        return self._read(lambda part: part.block(rows, columns))

    def _pairs(self, rows: Array, columns: Array) -> Vector:
        return self._read(lambda part: part._pairs(rows, columns))

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        parent_key, own_key = white.split(key)
        numbers = white.white_noise(own_key, (self.excess.room, count), self.dtype)
        draws = self.parent.draw(parent_key, count)
        return draws + self._added(lambda low: low.draw(numbers))

    def _guarded(self, valid: Guard) -> Operator:
        return self.replace(parent=guarded(self.parent, valid))

    def verify(self, need: Need, rows: Rows) -> Guard:
        return verified(self.parent, need, rows)

    def factor(self, need: Need) -> Factor:
        parent = factor_of(self.parent, need, subspace=True)
        return _WidenedFactor(parent, self.excess, self._added(_LowRank.growth))

    def plan(self) -> str:
        return f"a solve for each negative weight, if any; {self.parent.plan()}"

    def _subtracts(self) -> bool:
        return self.parent._subtracts()

    def _has_cheap_diagonal(self) -> bool:
        return False


class _WidenedFactor(Factor):
    parent: Factor
    excess: Excess
    growth: Scalar

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.parent.diagonal_like

    def solve(self, rhs: Columns) -> Columns:
        force = self.excess.force(rhs - self.null_part(rhs))
        solved = self.parent.solve(rhs) - force + self.null_part(force)
        return guard_of(self.growth) * solved

    def logdet(self) -> Scalar:
        return self.parent.logdet() + self.growth

    def log_volume(self) -> Scalar:
        return self.parent.log_volume() + self.growth

    def nullity(self) -> Scalar | None:
        return self.parent.nullity()

    def null_part(self, x: Columns) -> Columns:
        return self.parent.null_part(x)


def widened(
    mean: Vector,
    cov: Operator,
    excess: Excess,
    centre: Readings,
    force: Readings,
    forced: Bool[Array, ""] | bool,
) -> tuple[Vector, Operator, Scalar]:
    """A Gaussian times `exp(forceᵀd + dᵀE d / 2)`, with `d = H x − centre`.

    `forced` says whether the force, or its derivative, is anything but zero. Returns
    the new mean and covariance, and the log of the product's integral.
    """
    design, wider = excess.design, _in_its_entries(cov, excess) or Widened(cov, excess)
    gap = times(design, mean) - centre
    slope = force + excess.amounts * gap
    push = design.transpose().matmul(slope[:, None])

    def correction() -> tuple[Columns, Scalar]:
        if isinstance(wider, Widened):
            low, moved = _LowRank.of(cov, excess, push)
            return moved + low.term().matmul(push), low.growth()
        assert isinstance(wider, Inverse) and isinstance(cov, Inverse)
        factor = _at_a_maximum(lambda: precision_factor(wider.free_precision()))
        growth = precision_factor(cov.free_precision()).logdet() - factor.logdet()
        return wider._gained(wider.unpinned(factor.solve(wider.unpinned(push)))), growth

    step, growth = only_if(forced | jnp.any(excess.urgency > 0), correction)
    log_mass = (jnp.sum((force + slope) * gap) + jnp.sum(push * step) + growth) / 2
    return mean + step[:, 0], guarded(wider, guard_of(growth)), log_mass


def _in_its_entries(cov: Operator, excess: Excess) -> Operator | None:
    """An update leaves a precision with a gain of 0 or 1, if it has any."""
    if not isinstance(cov, Inverse):
        return None
    total = informed(cov.precision, excess.design, Diagonal(-excess.amounts))
    same = type(total) is type(cov.precision)
    return cov.replace(precision=total.promised()) if same else None


@moved_out.register
def _(cov: Widened) -> Flat | None:
    inner = moved_out(cov.parent)
    return inner and Flat(cov.replace(parent=inner.finite), inner.directions)


@rules.updates.register(Widened, priority=20)
def _update(prior: Widened, evidence: Evidence) -> Update:
    """The order of evidence does not matter, so the parent takes it first."""
    inner, zeros = update(prior.parent, evidence), jnp.zeros_like(prior.excess.amounts)
    shift, cov, log_mass = widened(
        *inner.posterior(), prior.excess, zeros, zeros, False
    )
    return Update(
        lambda: (shift, cov),
        lambda: inner.log_evidence() + log_mass - prior._added(_LowRank.growth) / 2,
    )
