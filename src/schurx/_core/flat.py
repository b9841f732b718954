"""A covariance that is infinite in a few directions."""

import dataclasses
import functools

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._numerics import dense, effort, sizes
from .._numerics.effort import Effort
from . import rules
from .algebra import add, guarded, scale
from .dense import Dense, is_dense
from .diagonal import Diagonal
from .directions import Directions
from .factor import Columns, Factor, Need, Scalar, Vector
from .flat_factor import FlatFactor
from .general import densified, factor_of, promise, root_of, verified
from .inputs import (
    MatrixLike,
    Precise,
    as_operator,
    common_dtype,
    convert,
    expect_shape,
    is_operator,
    real_array,
)
from .inverse import Inverse
from .low_rank import LowRankUpdate, bare_if_zero
from .operator import Operator
from .products import congruence
from .refusal import NOT_SEMIDEFINITE, Guard, is_traced, require, require_finite
from .restriction import masked, principal
from .rows import Rows
from .trend import Trend
from .variances import verified_variances
from .zero import Zero, with_values

INFINITE = (
    "A variance is infinite, because no data determine one of the flat directions. "
    "Observe more, drop a column of the trend, or take the `marginal` of the variables "
    "that it does not reach."
)
TOO_MANY = (
    f"The precision is zero for more than {sizes.MOST_HIDDEN} variables. Give them as "
    "`flat`."
)


def flat(basis: MatrixLike) -> Operator:
    """A covariance that is infinite along the k columns of `basis`.

    Use it alone, as `K + flat(F)` for an unknown linear trend, or as a block. It is
    exact: conditioning estimates the coefficients by generalised least squares, at the
    cost of k more solves. A density is that with variance v on each coefficient, plus
    `(k/2) log(2πv)`, as v grows; so `−2 log_evidence` is the REML criterion. Directions
    that the data do not determine are left out of k, and stay flat.

    Args:
        basis: `(n, k)`, or `(n,)` for one column. Its columns may be raw coordinates
            or powers, and need not be independent.

    Examples:
        >>> import numpy as np, schurx as sx
        >>> mean, cov = sx.observe(0, np.eye(3) + sx.flat([1, 1, 1]), [0, 1], [1, 3])
        >>> mean.round(6).tolist(), sx.variance(cov).round(6).tolist()
        ([1.0, 3.0, 2.0], [0.0, 0.0, 1.5])
    """
    dtype = common_dtype(basis)
    directions = as_directions(basis, "basis", dtype)
    return Flat(Zero(len(directions.columns), dtype), directions)


def as_directions(
    basis: MatrixLike, name: str, dtype: np.dtype, n: int | None = None
) -> Directions:
    if is_operator(basis):
        basis = densified(as_operator(basis, name, dtype))
    given = real_array(basis, name)
    given = given[:, None] if given.ndim == 1 else given
    expect_shape(given.shape, (n, None), name)
    if given.shape[1] == 0:
        given = np.zeros((len(given), 1), dtype)
    narrow = given.dtype.kind == "f" and given.dtype.itemsize < 8
    return Directions(*Precise.of(given, name, dtype, None), None, narrow)


class Flat(Operator):
    """`base + v F Fᵀ` as v grows. What F does not reach is read as in `base`."""

    base: Operator
    directions: Directions
    inherited: bool = eqx.field(static=True, default=False)
    """Whether `base` is a posterior, and these are what its data left flat."""
    bare: tuple[range, ...] = eqx.field(static=True, default=())
    """Variables that are known before tracing to have no part in `base`."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.base.shape

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    @property
    def symmetric(self) -> bool:
        return self.base.symmetric

    @property
    def semidefinite(self) -> bool:
        return self.base.semidefinite

    @property
    def finite(self) -> Operator:
        return with_values(self.base)

    def promised(self) -> Operator:
        return self.replace(base=promise(self.base))

    def _unless_reached(self, *parts: Rows) -> Guard:
        reached = self.directions.reached()
        return require(~jnp.concatenate([x.take(reached) for x in parts]), INFINITE)

    def proper(self) -> Operator:
        """This with no flat directions, refusing if it has any."""
        return guarded(self.finite, self._unless_reached(Rows(self.shape[0])))

    def matmul(self, x: Columns) -> Columns:
        return self._unless_reached(Rows(len(x))) * self.base.matmul(x)

    def transpose(self) -> Operator:
        return self.replace(base=self.base.transpose())

    def diagonal(self) -> Vector:
        return self.base.diagonal() * self._unless_reached(Rows(self.shape[0]))

    def magnitude(self) -> Vector:
        return self.base.magnitude()

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        return self.base.block(rows, columns) * self._unless_reached(rows, columns)

    def _pairs(self, rows: Array, columns: Array) -> Vector:
        valid = self._unless_reached(*(Rows(self.shape[0], x) for x in (rows, columns)))
        return valid * self.base._pairs(rows, columns)

    def submatrix(self, rows: Rows, columns: Rows) -> Operator | None:
        if rows is not columns:
            return None
        directions = self.directions.take(rows)
        return Flat(principal(self.base, rows), directions, self.inherited)

    def masked(self, mask: Rows) -> Operator:
        return Flat(masked(self.base, mask), self.directions.take(mask))

    def scaled(self, scalar: Scalar) -> Operator:
        """A multiple of infinity is the same, so REML may profile out a scale."""
        was = self.directions
        valid = require((scalar >= 0) | ~jnp.any(was.reached()), NOT_SEMIDEFINITE)
        directions = dataclasses.replace(was, columns=valid * was.columns)
        return Flat(scale(self.base, scalar), directions)

    def _guarded(self, valid: Guard) -> Operator:
        return self.replace(base=guarded(self.finite, valid))

    def verify(self, need: Need, rows: Rows) -> Guard:
        valid = require_finite(self.directions.columns, "basis")
        return (
            valid * verified_variances(self.finite) * verified(self.finite, need, rows)
        )

    def factor(self, need: Need) -> Factor:
        base, n = promise(self.finite), self.shape[0]
        need = Need.DEFINITE if need is Need.INVERTIBLE else need
        require_finite(self.directions.columns, "basis")
        if base._on_a_subspace:
            parent = factor_of(base, need, subspace=True)
            return FlatFactor.off_a_subspace(parent, self.directions)
        lifting = is_lifting(base, n, True)
        weighed = lifting or (effort.is_careful() and base._has_cheap_diagonal())
        trend = Trend.of(self.directions, base.magnitude() if weighed else None)
        if lifting:
            base = lifted(base, jnp.any(base._noise() == 0) * trend.read)
        return FlatFactor.of(factor_of(base, need), trend)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        return self._unless_reached(Rows(self.shape[0])) * self.finite.draw(key, count)

    def root(self) -> Operator:
        return scale(root_of(self.finite), self._unless_reached(Rows(self.shape[0])))

    def plan(self) -> str:
        k = self.directions.columns.shape[-1]
        return f"QR of up to k = {k} flat directions, k solves; {self.finite.plan()}"

    def _with_room(self, design: Operator) -> Operator | None:
        roomy = self.base._with_room(design) if self.inherited else None
        return roomy and self.replace(base=roomy)

    def _draws_densely(self) -> bool:
        return self.finite._draws_densely()

    def _needs_care(self, shortcuts: bool) -> bool:
        if self.inherited:
            return self.base._needs_care(shortcuts)
        return not (shortcuts and self.base._is_plain())

    def _subtracts(self) -> bool:
        return self.base._subtracts()

    def _has_cheap_diagonal(self) -> bool:
        return False


def is_lifting(base: Operator, rows: int, exact: bool) -> bool:
    """Whether this attempt gives the flat directions a finite variance as well.

    That changes no answer. It makes the covariance of `exact` data definite where the
    rest of the prior is singular, as a Brownian motion is at its start.
    """
    if not base._needs_lifting:
        return False
    at_hand = is_dense(base) or isinstance(base, Diagonal)
    if base._stored is None and (sizes.is_small(rows) or (exact and at_hand)):
        return effort.reached(Effort.CAREFUL)
    return exact and sizes.fits_in_reserve(rows, rows) and effort.reached(Effort.DENSE)


def lifted(base: Operator, columns: Columns) -> Operator:
    """`base + columns columnsᵀ`."""
    if isinstance(base, Dense):
        return Dense(base.entries + dense.matmul(columns, columns.T), True, base.shift)
    return LowRankUpdate(promise(base.replace()), columns)


@rules.sums.register(Flat, Operator, priority=200)
def _add(a: Flat, b: Operator) -> Operator:
    other = moved_out(b)
    if other is None:
        return Flat(add(a.base, b), a.directions)
    both = Directions.joined([a.directions, other.directions])
    return Flat(add(a.base, other.base), both)


@rules.congruences.register(Operator, Flat, priority=200)
def _transform(transform: Operator, cov: Flat) -> Operator:
    images = cov.directions.through(transform).unrounded()
    return Flat(congruence(transform, cov.base), images)


@rules.divergences.register(Flat, Operator, priority=200)
@rules.divergences.register(Operator, Flat, priority=200)
def _divergence(p: Operator, q: Operator) -> Scalar:
    return rules.divergences(
        *(x.proper() if isinstance(x, Flat) else x for x in (p, q))
    )


@functools.singledispatch
def moved_out(operator: Operator) -> Flat | None:
    """The operator with the flat directions of its parts outermost, if it has any."""
    return operator if isinstance(operator, Flat) else None


@moved_out.register
def _(operator: LowRankUpdate) -> Flat | None:
    inner = moved_out(operator.base)
    return inner and Flat(operator.over(inner.base), inner.directions)


def convert_with_flat_outside(value: Operator, name: str, dtype: np.dtype) -> Operator:
    """The conversion of a structure whose parts may be flat."""
    operator = convert.dispatch(Operator)(value, name, dtype)
    return moved_out(operator) or operator


@convert.register(Flat)
def _(value: Flat, name: str, dtype: np.dtype) -> Operator:
    """Directions that can be seen to be none need not be compiled."""
    operator, columns = convert.dispatch(Operator)(value, name, dtype), value.directions
    if value.inherited or is_traced(columns) or np.asarray(columns.columns).any():
        return operator
    return operator.finite  # type: ignore[attr-defined]


@convert.register(LowRankUpdate)
def _convert(value: LowRankUpdate, name: str, dtype: np.dtype) -> Operator:
    return convert_with_flat_outside(bare_if_zero(value), name, dtype)


@functools.singledispatch
def without_zero_rows(operator: Operator) -> tuple[Operator, Array] | None:
    """The covariance with 0 for each infinite variance, and where those were.

    They are zeros in a precision, which only its values can show.
    """
    return None


@without_zero_rows.register
def _(operator: Inverse) -> tuple[Operator, Array] | None:
    filled = operator.filled() if operator.free is None else None
    if filled is None:
        return None
    precision, absent = filled
    return operator.replace(precision=precision, free=Rows.where(~absent)), absent


def split_flat(prior: Operator) -> Flat | None:
    """The prior's flat directions, of which only a last attempt looks for more."""
    found = None if effort.current() is None else without_zero_rows(prior)
    if found is not None and effort.reached(Effort.DENSE):
        base, absent = found
        n = len(absent)
        index = jnp.flatnonzero(absent, size=min(n, sizes.MOST_HIDDEN), fill_value=n)
        valid = require(jnp.sum(absent) <= len(index), TOO_MANY)
        axes = lax.stop_gradient(valid * (jnp.arange(n)[:, None] == index))
        return Flat(base, Directions(axes.astype(prior.dtype)))
    return moved_out(prior)
