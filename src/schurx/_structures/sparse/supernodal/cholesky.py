"""What a sparse Cholesky factor gives, under every transformation."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ...._numerics import lapack, roundoff
from ...._numerics.forms import Form
from ...._numerics.promotion import custom_jvp
from ..indexing import add_at, take
from . import sweeps
from .plan import Plan
from .sweeps import Slots, Store, Values

Columns = Float[Array, "n k"]
FEW_COLUMNS = 5


class Frozen(NamedTuple):
    """A factor with no derivative. Its methods take the values that it was made of."""

    plan: Plan
    store: Store

    @classmethod
    def of(cls, plan: Plan, values: Values) -> "Frozen":
        leaves, structure = jax.tree.flatten(plan)

        def eliminate(values: Values, *leaves: Array) -> Store:
            return sweeps.eliminate(jax.tree.unflatten(structure, leaves), values)

        return cls(plan, lapack.safe_in_batches(eliminate)(values, *leaves))

    def pivots(self) -> Float[Array, " n"]:
        """The diagonal of U, by node."""
        return 1 / take(self.store, self.plan.diagonal)

    def _in_slots(self, b: Columns) -> Slots:
        zeros = jnp.zeros((self.plan.slots, b.shape[1]), b.dtype)
        return add_at(zeros, self.plan.slot, b)

    def solve(self, b: Columns) -> Columns:
        """(UᵀU)⁻¹ b, with no derivative in the matrix."""
        unread = jnp.zeros(self.plan.position.shape, b.dtype)
        half = _INVERSE_ROOT(self, unread, self._in_slots(b), None)
        return take(_INVERSE_ROOT(self, unread, None, half), self.plan.slot)

    def colour(self, values: Values, z: Columns) -> Columns:
        """U⁻¹ z, which turns white noise into draws with covariance (UᵀU)⁻¹."""
        return take(
            _INVERSE_ROOT(self, values, None, self._in_slots(z)), self.plan.slot
        )

    def inverse(self, values: Values) -> Values:
        """The inverse on the matrix's pattern."""
        return _LOGDET(self, values, None)

    def logdet(self, values: Values) -> Float[Array, ""]:
        return _logdet(self, values)


@custom_jvp
def _logdet(frozen: Frozen, values: Values) -> Float[Array, ""]:
    return 2 * jnp.sum(jnp.log(frozen.pivots()))


@_logdet.defjvp
def _logdet_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    frozen, values = primals
    return _logdet(frozen, values), jnp.sum(frozen.inverse(values) * tangents[1])


@custom_jvp
def _live(frozen: Frozen, values: Values) -> Store:
    """The store as a function of `values`. Only a derivative factorises again."""
    return frozen.store


@_live.defjvp
def _live_jvp(primals: tuple, tangents: tuple) -> tuple[Store, Store]:
    frozen, values = primals
    return jax.jvp(lambda v: sweeps.eliminate(frozen.plan, v), (values,), tangents[1:])


def _inverse(frozen: Frozen, values: Values) -> Values:
    return sweeps.pull_back(frozen.plan, _live(frozen, values), None)


def _substitute(sweep: Callable, frozen: Frozen, values: Values, b: Slots) -> Slots:
    """A product with a few columns is slower than as many with one."""
    run = functools.partial(sweep, frozen.plan, _live(frozen, values))
    if not 1 < b.shape[1] <= FEW_COLUMNS:
        return run(b)
    return lax.map(run, b.T[..., None])[..., 0].T


_forward = functools.partial(_substitute, sweeps.forward)
_backward = functools.partial(_substitute, sweeps.backward)


def _root_gradient(frozen: Frozen, values: Values, c: Slots, z: Slots) -> Values:
    draw = sweeps.Draw(z, _backward(frozen, values, z), _forward(frozen, values, c))
    return sweeps.pull_back(frozen.plan, _live(frozen, values), draw)


_LOGDET = Form(_inverse)
_INVERSE_ROOT = Form(_root_gradient, (_backward, _forward))
"""`cᵀ U⁻¹ z`."""


def rounding_of(plan: Plan, dtype: jnp.dtype, least: float = 0.0) -> Float[Array, " n"]:
    """One rounding for each term of a row, or `least`, as a share of its diagonal."""
    return jnp.maximum(roundoff.epsilon(dtype) * (plan.degree + 2).astype(dtype), least)


def is_definite(
    frozen: Frozen, diagonal: Float[Array, " n"], rounding: Float[Array, " n"]
) -> Bool[Array, ""]:
    """Whether the matrix stays definite when its diagonal loses the share `rounding`.

    Small pivots do not tell: the last pivot of a singular Laplacian holds the rounding
    errors of its whole component. So scale the matrix to a unit diagonal, let T hold
    `rounding`, and test that `A⁻¹ T` shrinks two probes. With no positive entry off the
    diagonal `A⁻¹` has no negative one, and then the first probe, all ones, proves it.
    The second has mixed signs.
    """
    signed, unit = (
        roundoff.probe(len(diagonal), diagonal.dtype)[:, 0],
        jnp.sqrt(diagonal),
    )

    def shrinks(probe: Array) -> Array:
        force = rounding * probe
        response = unit * frozen.solve((unit * force)[:, None])[:, 0]
        stiff = jnp.sum(response * (rounding * response - force)) <= 0
        return stiff & jnp.all(jnp.abs(response) < 1)

    # One at a time, they share their compiled code with any other solve.
    stiff = lax.map(shrinks, jnp.stack([jnp.ones_like(signed), signed]))
    return jnp.all(stiff) & jnp.all((frozen.pivots() / unit) ** 2 > rounding)
