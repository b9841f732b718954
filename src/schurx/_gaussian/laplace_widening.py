"""The posterior of `laplace`, widened by the weights that are negative.

A structure that cannot absorb them gains the low rank `V (I − E H V)⁻¹ E Vᵀ` with
`V = Σ Hᵀ`. Either is a branch that runs only if there are any.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._core import rules
from .._core.algebra import guarded
from .._core.dense_factor import CholeskyFactor
from .._core.factor import Columns, Factor, Need, Scalar, Vector
from .._core.flat import Flat, moved_out
from .._core.general import factor_of, times, verified
from .._core.low_rank import LowRankUpdate
from .._core.operator import Operator, Wrapper
from .._core.refusal import (
    Guard,
    guard_of,
    refuse_large_dense,
    require,
    unless_doubtful,
)
from .._core.rows import Rows
from .._core.zero import Zero
from .._numerics import dense, effort, lu, roundoff, sizes, white
from .._numerics.batching import rarely
from .._numerics.dense import matmul
from .._numerics.effort import Effort
from .evidence import Evidence, Readings, Update
from .laplace_excess import (
    Absorbed,
    Excess,
    absorptions,
    at_a_maximum,
    in_its_entries,
    is_urgent,
)
from .update import update

T = TypeVar("T")

TOO_MANY = (
    "More than {} entries have negative curvature, and a solve for each would pass the "
    "limit on memory. A sparse precision or a `StateSpace` takes any number."
)


def _only_if(
    needed: Bool[Array, ""], compute: Callable[[], T], zeros: T, excess: Excess
) -> T:
    """`compute()` or zeros. A derivative keeps no arrays for a branch not taken.

    Of two attempts, only the second has the branch.
    """
    if not excess.expected and Effort.CAREFUL in effort.requested():
        valid = unless_doubtful(~needed)
        return jax.tree.map(lambda x: valid * x, zeros)
    traced = jax.make_jaxpr(jax.checkpoint(compute))()
    found = rarely(
        needed, lambda: jaxpr_as_fun(traced)(), lambda: jax.tree.leaves(zeros)
    )
    return jax.tree.unflatten(jax.tree.structure(zeros), found)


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
        cov = excess.finite_part(cov)

        shape = max(design.shape), len(rows)
        refuse_large_dense(shape, cov.dtype, "A solve for each negative weight")
        units = rows.spread(jnp.eye(len(rows), dtype=cov.dtype))
        both = cov.matmul(jnp.hstack([design.transpose().matmul(units), forces]))
        columns, moved = jnp.split(both, [len(rows)], axis=1)
        read, amounts = rows.take(design.matmul(columns)), rows.take(amounts)
        read, root = dense.symmetrize(read), roundoff.safe_sqrt(amounts)
        system = dense.add_diagonal(-amounts[:, None] * read, 1)
        scaled = dense.add_diagonal(-root[:, None] * read * root, 1)
        symmetric = at_a_maximum(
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

    @property
    def growth(self) -> Scalar:
        return -self.valid * lu.logdet(self.system, self.frozen)


class Widened(Wrapper):
    """The covariance whose precision is the parent's, less an excess."""

    excess: Excess

    @property
    def semidefinite(self) -> bool:
        return True

    @property
    def _on_a_subspace(self) -> bool:  # type: ignore[override]
        return self.parent._on_a_subspace

    def _absorbed(self) -> Absorbed | None:
        few = sizes.is_small_graph(len(self.excess.amounts))
        return None if few else absorptions(self.parent, self.excess)

    def _low_rank(self) -> _LowRank:
        none = jnp.zeros((self.shape[0], 0), self.dtype)
        return _LowRank.of(self.parent, self.excess, none)[0]

    def _if_any(self, compute: Callable[[], Array], like: Array) -> Array:
        needed = jnp.any(self.excess.urgency > 0)
        return _only_if(needed, compute, jnp.zeros_like(like), self.excess)

    def _read(self, read: Callable[[Operator], Array]) -> Array:
        own = read(self.parent)

        def added() -> Array:
            found = self._absorbed()
            return read(found.cov) - own if found else read(self._low_rank().term())

        return own + self._if_any(added, own)

    def growth(self) -> Scalar:
        """By how much its log-determinant exceeds the parent's."""
        return self._if_any(
            lambda: (self._absorbed() or self._low_rank()).growth,
            jnp.zeros((), self.dtype),
        )

    def respond(self, forces: Columns) -> tuple[Columns, Scalar]:
        """A product and `growth`, from one factorisation and with no branch."""
        if found := self._absorbed():
            return found.cov.matmul(forces), found.growth
        low, moved = _LowRank.of(self.parent, self.excess, forces)
        return moved + low.term().matmul(forces), low.growth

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
        if found := self._absorbed():
            return found.cov.draw(key, count)
        parent_key, own_key = white.split(key)
        numbers = white.white_noise(own_key, (self.excess.room, count), self.dtype)
        draws = self.parent.draw(parent_key, count)
        return draws + self._if_any(lambda: self._low_rank().draw(numbers), draws)

    def _guarded(self, valid: Guard) -> Operator:
        return self.replace(parent=guarded(self.parent, valid))

    def verify(self, need: Need, rows: Rows) -> Guard:
        return verified(self.parent, need, rows)

    def factor(self, need: Need) -> Factor:
        parent = factor_of(self.parent, need, subspace=True)
        return _WidenedFactor(parent, self.excess, self.growth())

    def plan(self) -> str:
        return f"any negative weights widen it; {self.parent.plan()}"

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
    found: Update,
    excess: Excess,
    centre: Readings,
    force: Readings,
    forced: Bool[Array, ""] | bool,
) -> tuple[Vector, Operator, Scalar]:
    """A posterior times `exp(forceᵀd + dᵀE d / 2)`, with `d = H x − centre`.

    `forced` says whether the force, or its derivative, is anything but zero. Returns
    the new mean and covariance, and the log of the product's integral.
    """
    mean, cov = found.posterior()
    design, wider = excess.design, in_its_entries(cov, excess) or Widened(cov, excess)
    gap = times(design, mean) - centre
    slope = force + excess.amounts * gap
    push = design.transpose().matmul(slope[:, None])

    def correction() -> tuple[Columns, Scalar]:
        held = found.factorised() if found.factorised else cov
        if isinstance(wider, Widened):
            return Widened(held, excess).respond(push)
        # The factor may be that of a masked precision, which has no entries to change.
        absorbed = absorptions(held, excess) or absorptions(cov, excess)
        return absorbed.cov.matmul(push), absorbed.growth

    needed = forced | jnp.any(excess.urgency > 0)
    zeros = jnp.zeros_like(push), jnp.zeros((), push.dtype)
    step, growth = _only_if(needed, correction, zeros, excess)
    log_mass = (jnp.sum((force + slope) * gap) + jnp.sum(push * step) + growth) / 2
    return mean + step[:, 0], guarded(wider, guard_of(growth)), log_mass


@moved_out.register
def _(cov: Widened) -> Flat | None:
    inner = moved_out(cov.parent)
    return inner and Flat(cov.replace(parent=inner.finite), inner.directions)


@rules.updates.register(Widened, priority=20)
def _update(prior: Widened, evidence: Evidence) -> Update:
    """The order of evidence does not matter, so the parent takes it first."""
    inner, zeros = update(prior.parent, evidence), jnp.zeros_like(prior.excess.amounts)
    shift, cov, log_mass = widened(inner, prior.excess, zeros, zeros, False)
    return Update(
        lambda: (shift, cov),
        lambda: inner.log_evidence() + log_mass - prior.growth() / 2,
    )
