"""The lazy inverse, which is how a precision stands in for a covariance."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._numerics import effort, roundoff
from . import rules
from .algebra import Sum, add, guarded, scale
from .dense import Dense
from .diagonal import Diagonal
from .factor import Columns, Factor, Need, Scalar, Vector
from .general import (
    dense_factor,
    factor_of,
    flattened,
    promise,
    root_of_gain,
    turns_dense,
    verdict,
    verified,
    with_factor,
)
from .operator import Operator
from .refusal import (
    NOT_SEMIDEFINITE,
    PRECISION,
    Guard,
    about,
    guard_of,
    require,
    unless_cancelled,
)
from .restriction import Masked, masked
from .rows import Rows

PINNED = "The covariance is singular, because some variables are known exactly."


def invert(operator: Operator) -> Operator:
    return operator.inverse() or Inverse(operator)


def precision_factor(precision: Operator, need: Need = Need.DEFINITE) -> Factor:
    with about(PRECISION):
        return factor_of(precision, need)


def off_zero(values: Array, scale: Array | float) -> Array:
    """Variances that can be divided by: 0 becomes a negligible share of `scale`."""
    share = roundoff.nudge(values) + roundoff.arithmetic_epsilon(values.dtype) ** 2
    return values + lax.stop_gradient(jnp.where(values == 0, share * scale, 0))


def divisible_gain(gain: Scalar) -> Scalar:
    """The multiple of a covariance, as what divides its precision."""
    return require(gain >= 0, NOT_SEMIDEFINITE) * off_zero(gain, 1.0)


def softness(precision: Operator) -> Vector:
    """The variance of each variable given all others, or 1 if that is infinite."""
    return 1 / roundoff.positive_or_one(lax.stop_gradient(precision.magnitude()))


class Inverse(Operator):
    """`gain · precision⁻¹`, on the variables that `free` keeps.

    The others are pinned, and have no variance. The gain may be zero or negative.
    """

    precision: Operator
    free: Rows | None = None
    gain: Scalar | None = None
    declared: bool = eqx.field(static=True, default=False)

    @property
    def shape(self) -> tuple[int, int]:
        return self.precision.shape

    @property
    def dtype(self) -> np.dtype:
        return self.precision.dtype

    @property
    def symmetric(self) -> bool:
        return self.declared or self.precision.symmetric

    @property
    def semidefinite(self) -> bool:
        return self.declared or (self.gain is None and self.precision.semidefinite)

    def promised(self) -> Operator:
        return self.replace(precision=promise(self.precision), declared=True)

    def free_precision(self) -> Operator:
        """The precision with the identity at the pins, as a stored one already has."""
        stored = self.precision._stored is not None
        return self.precision if stored else masked(self.precision, self.free)

    def filled(self) -> tuple[Operator, Array] | None:
        """A precision of plain parts with 1 for each row of zeros, and those rows."""
        precision, parts = self.precision, self.precision.children()
        plain = (precision._plain or parts) and all(x._is_plain() for x in parts)
        if not plain or precision._stored or not precision._has_cheap_diagonal():
            return None
        absent = lax.stop_gradient(precision.magnitude()) == 0
        total = add(precision, Diagonal(absent.astype(self.dtype), None, True))
        return (total, absent) if type(total) is type(precision) else None

    def _factor(self) -> Factor:
        definite = self.declared or self.free is not None
        need = Need.DEFINITE if definite else Need.INVERTIBLE
        return effort.once(
            (self,), lambda: precision_factor(self.free_precision(), need)
        )

    def factorised(self) -> "Inverse":
        """This with one factor for all of its products in the rest of this call."""
        with about(PRECISION):
            precision = with_factor(self.free_precision(), Need.DEFINITE)
        return self.replace(precision=precision)

    def unpinned(self, x: Array) -> Array:
        """`x` with zeros in the pinned rows. A product keeps the NaN of a refusal."""
        return x if self.free is None else (x.T * self.free.flags()).T

    def _gained(self, x: Array) -> Array:
        return x if self.gain is None else self.gain * x

    def without_gain(self) -> "Inverse":
        """The same covariance, with a gain of zero as a negligible one."""
        if self.gain is None:
            return self
        gain = divisible_gain(self.gain)
        precision = scale(self.precision, 1 / gain).promised()
        return self.replace(precision=precision, gain=None)

    def matmul(self, x: Columns) -> Columns:
        return self._gained(self.unpinned(self._factor().solve(self.unpinned(x))))

    def transpose(self) -> Operator:
        if self.symmetric:
            return self
        return self.replace(precision=self.precision.transpose())

    def diagonal(self) -> Vector:
        own = effort.once((self, Diagonal), lambda: self._factor().inverse_diagonal())
        return self._gained(self.unpinned(own))

    def _pairs(self, rows: Array, columns: Array) -> Vector:
        found = rules.inverse_pairs(self, (rows, columns))
        if found is None:
            return super()._pairs(rows, columns)
        free = self.unpinned(jnp.ones(self.shape[0], self.dtype))
        return self._gained(free[rows] * free[columns] * found)

    def inverse(self) -> Operator:
        precision = self.precision
        if self.gain is not None:
            valid = require(self.gain != 0, PINNED)
            precision = scale(precision, valid / self.gain)
            precision = precision.promised() if self.declared else precision
        if self.free is None:
            return precision
        return guarded(precision, require(self.free.flags(), PINNED))

    def scaled(self, scalar: Scalar) -> Operator:
        return self.replace(gain=self._gained(scalar), declared=False)

    def _guarded(self, valid: Guard) -> Operator:
        if self.gain is not None:
            return self.replace(gain=self.gain * valid)
        return self.replace(precision=guarded(self.precision, valid))

    def masked(self, mask: Rows) -> Operator:
        method = f"Schur complement of the precision; {self.plan()}"
        return Masked(self, mask, 1.0, MarginalFactor.of, method)

    def verify(self, need: Need, rows: Rows) -> Guard:
        """Each entry of a covariance depends on the whole of its precision."""
        with about(PRECISION):
            valid = verified(self.precision, need)
        return valid * verdict(need, True, lambda: self._gained(jnp.ones(())) >= 0)

    def factor(self, need: Need) -> Factor:
        if need.allows_jitter and self.free is not None:
            return super().factor(need)
        general = need is Need.INVERTIBLE and not self.declared
        return InverseFactor(self.inverse(), general)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        precision = self.free_precision()
        factor = precision_factor(precision)
        draws = factor.draw_inverse(key, count)
        if draws is None:
            draws = factor.solve(precision.draw(key, count))
        if self.gain is not None:
            draws *= root_of_gain(self.gain)
        return self.unpinned(draws)

    def plan(self) -> str:
        return (
            f"precision form, never inverted; {flattened(self.free_precision()).plan()}"
        )

    def _has_cheap_diagonal(self) -> bool:
        return isinstance(self.precision, Diagonal)


class InverseFactor(Factor):
    """Solving is a product with the precision, which only `logdet` factorises."""

    precision: Operator
    general: bool = eqx.field(static=True)

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.precision.in_structure()

    def solve(self, rhs: Columns) -> Columns:
        return self.precision.matmul(rhs)

    def logdet(self) -> Scalar:
        need = Need.INVERTIBLE if self.general else Need.DEFINITE
        return -precision_factor(self.precision, need).logdet()

    def inverse_diagonal(self) -> Vector:
        return self.precision.diagonal()


class MarginalFactor(Factor):
    """The kept block of an inverse, whose own inverse is a Schur complement."""

    cov: Inverse
    hidden: Factor
    keep: Vector

    @classmethod
    def of(cls, part: Masked, need: Need) -> "MarginalFactor":
        assert isinstance(part.parent, Inverse)
        cov, keep = part.parent, part.keep
        valid: Guard = 1.0 if cov.gain is None else require(cov.gain != 0, PINNED)
        cov, hidden = cov.without_gain(), Rows(len(keep), None, ~keep)
        if cov.free is not None:
            valid *= require(cov.free.flags() | ~keep, PINNED)
            hidden = hidden.keeping(cov.free)
        factor = precision_factor(masked(cov.precision, hidden))
        return cls(cov, factor, valid * keep.astype(cov.dtype))

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.cov.in_structure()

    def solve(self, rhs: Columns) -> Columns:
        keep, precision = self.keep[:, None], self.cov.precision
        pull = self.cov.unpinned((1 - keep) * precision.matmul(keep * rhs))
        field = keep * rhs - self.hidden.solve(pull)
        return keep * precision.matmul(field) + (1 - keep) * rhs

    def logdet(self) -> Scalar:
        whole = precision_factor(self.cov.free_precision()).logdet()
        return guard_of(self.keep) * (self.hidden.logdet() - whole)


class NoisyInverse(Sum):
    """`Q⁻¹ + diag(noise)`, factorised through `Q + diag(noise)⁻¹`."""

    def masked(self, mask: Rows) -> Operator:
        return Masked(self, mask, 1.0, _NoisyFactor.of, self.plan())

    def submatrix(self, rows: Rows, columns: Rows) -> None:
        return None

    def factor(self, need: Need) -> Factor:
        return _NoisyFactor.of(Masked(self, Rows(self.shape[0])), need)

    def plan(self) -> str:
        return f"factorises the precision plus the inverse noise; {self.left.plan()}"


class _NoisyFactor(Factor):
    precision: Operator
    noise: Float[Array, "#n"]
    mask: Rows
    updated: Factor

    @classmethod
    def of(cls, part: Masked, need: Need) -> Factor:
        cov, noise = part.parent.children()
        assert isinstance(cov, Inverse) and isinstance(noise, Diagonal)
        # Terms that are not covariances can still have a definite sum.
        if not part.semidefinite and turns_dense(part):
            return dense_factor(part, need)
        precision = cov.without_gain().precision
        soft = softness(precision)
        values = off_zero(noise.values, jnp.min(soft) if noise.uniform else soft)
        values = values if part.mask.keep is None else jnp.where(part.keep, values, 1)
        values *= require(values > 0, NOT_SEMIDEFINITE)
        return cls(precision, values, part.mask, _updated(precision, values, part.mask))

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.precision.in_structure()

    def solve(self, rhs: Columns) -> Columns:
        # W (Q + W)⁻¹ Q equals W − W (Q + W)⁻¹ W, and subtracts nothing.
        kept = self.updated.solve(self.precision.matmul(self.mask.take(rhs)))
        hidden = ~self.mask.flags()[:, None]
        return (self.mask.flags() / self.noise)[:, None] * kept + hidden * rhs

    def logdet(self) -> Scalar:
        own = jnp.sum(jnp.log(jnp.broadcast_to(self.noise, self.diagonal_like.shape)))
        return self.updated.logdet() - precision_factor(self.precision).logdet() + own

    def inverse_diagonal(self) -> Vector:
        # Here the subtraction is needed, so the noise is kept clear of round-off.
        soft = softness(self.precision)
        least = roundoff.arithmetic_epsilon(soft.dtype) ** 0.5 * soft
        noise = roundoff.raised_to(
            self.noise, least if self.noise.ndim else least.min()
        )
        weight = self.mask.flags() / noise
        left = (
            1 - weight * _updated(self.precision, noise, self.mask).inverse_diagonal()
        )
        return unless_cancelled(left, 64) * weight * left + ~self.mask.flags()


def _updated(precision: Operator, noise: Array, mask: Rows) -> Factor:
    weight = 1 / noise if mask.keep is None else mask.keep / noise
    return precision_factor(add(precision, Diagonal(weight, mask.size, True)))


@rules.sums.register(Inverse, Diagonal)
def _add_noise(cov: Inverse, noise: Diagonal) -> Operator | None:
    if cov.free is not None or isinstance(cov.precision, Dense):
        return None
    if isinstance(cov.precision, Diagonal):
        own = cov._gained(1 / cov.precision.values)
        return add(Diagonal(own, cov.shape[0], cov.semidefinite), noise)
    return NoisyInverse(cov, noise)
