"""A chain given its readings, for the length of one call.

A filter loses the variances that follow a vague start. So a careful attempt takes the
wide part of the start out, as unknowns that are fitted afterwards (de Jong 1991).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._core.dense_factor import CholeskyFactor
from ..._core.factor import Columns, Factor, Need, Scalar, Vector, regularise
from ..._core.refusal import (
    SINGULAR,
    Guard,
    about,
    require,
    unless_cancelled,
    unless_doubtful,
)
from ..._core.trend import Grading, Orthonormal
from ..._numerics import dense, effort, roundoff
from ..._numerics.batching import rarely
from ..._numerics.dense import matmul
from ..._numerics.dense import stacked_matmul as times
from ..._numerics.effort import Effort
from . import sweeps
from .model import Readings, typical_spread
from .parts import Blocks, Parts
from .sweeps import Data, Gains, Smoothed, States

TOO_UNEVEN = (
    "The chain is so much wider at some steps than its readings leave it at others "
    "that rounding loses the narrower variances."
)


class Start(NamedTuple):
    """The filter's response to k unknowns in the first state."""

    means: Float[Array, "T d k"]
    innovations: Float[Array, "T p k"]
    prior: Float[Array, "k k"]
    """The root of their prior precision."""


class Smoother(NamedTuple):
    model: Gains
    Q: Parts
    readings: Readings
    start: Start | None
    jitter: Float[Array, "T p"]
    scale: Float[Array, "T p"]
    """The magnitude of each reading, apart from a vague start."""
    valid: Scalar
    expected: tuple[Data, Data] | None
    """Data that were known in advance, and their innovations."""

    @classmethod
    def of(
        cls,
        F: Parts,
        Q: Parts,
        P0: Array,
        given: Readings,
        steps: int,
        need: Need,
        data: Data | None,
    ) -> "Smoother":
        H, noise, seen = given
        blank, wide = jnp.zeros((steps, H.shape[1]), P0.dtype), None
        scale, jitter = blank, blank
        along = jnp.zeros((1, H.shape[1], 1), P0.dtype) if data is None else data

        def filtered(*model: Any) -> tuple[Gains, Array, Any]:
            F, Q, P0, H, variances = model
            variances = jnp.where(seen, variances, jnp.inf)
            *found, innovations = sweeps.covariances(
                F, Q, P0, H, variances, along, steps
            )
            return *found, None if data is None else (data, innovations)  # type: ignore[return-value]

        if not H.shape[1] or not effort.reached(Effort.CAREFUL):
            model, sizes, expected = filtered(F, Q, P0, H, noise)
            valid = _verify_digits(model, sizes, seen)
            return cls(
                model,
                Q,
                given,
                None,
                jitter,
                scale,
                jnp.asarray(valid, P0.dtype),
                expected,
            )

        spread = _spread(F, Q, P0)
        scale += jnp.sum(lax.stop_gradient(H) ** 2 * spread, axis=2)
        tight = seen & (noise < roundoff.leeway(P0.dtype) * scale)
        P0, wide = _narrowed(
            P0, jnp.where(jnp.any(tight), spread, typical_spread(F, Q))
        )
        least = scale * jnp.where(
            noise > 0,
            64 * roundoff.arithmetic_epsilon(P0.dtype),
            4 * roundoff.epsilon(P0.dtype),
        )

        def is_definite(model: Gains) -> Array:
            weights = lax.stop_gradient(model.weights)
            return jnp.all(~seen | ((weights > 0) & (weights * least < 1)))

        def raised(level: Array) -> Array:
            return tight * jnp.maximum(
                level * roundoff.positive_or_one(scale) - noise, 0
            )

        def attempt(level: Scalar) -> tuple[None, Array]:
            fixed = lax.stop_gradient((F, Q, P0, H, noise + raised(level)))
            return None, is_definite(filtered(*fixed)[0])

        if need.allows_jitter:
            level = rarely(
                jnp.any(tight),
                lambda: regularise(need, attempt, P0.dtype)[1],
                lambda: jnp.zeros((), P0.dtype),
            )
            jitter = lax.stop_gradient(raised(level))
        model, sizes, expected = filtered(F, Q, P0, H, noise + jitter)
        with about("covariance"):
            valid = require(is_definite(model), SINGULAR)
        valid *= _verify_digits(model, sizes, seen & ~tight)
        none = jnp.zeros((1, H.shape[1], len(P0)), P0.dtype)
        unit = jnp.eye(len(P0), dtype=P0.dtype)
        start = Start(*sweeps.forward(model, wide, none), unit)
        return cls(
            model,
            Q,
            given,
            start,
            jitter,
            scale,
            jnp.asarray(valid, P0.dtype),
            expected,
        )

    def whitened(self, innovations: Data) -> Columns:
        root = roundoff.safe_sqrt(self.model.weights)[..., None]
        return lax.collapse(root * innovations, 0, 2)

    def _fitted(self) -> tuple[Start, Scalar]:
        """The start in coordinates of unit posterior variance, and its log-volume."""

        def fit() -> tuple[Start, Scalar]:
            assert self.start is not None
            rows = jnp.vstack([self.whitened(self.start.innovations), self.start.prior])
            basis = Orthonormal.of(
                rows, Grading.of_some(rows, jnp.ones(rows.shape[1], bool))
            )
            parts = (
                basis(x.reshape(-1, x.shape[-1])).reshape(x.shape) for x in self.start
            )
            return Start(*parts), basis.logdet()

        return effort.once((self.start, self.model), fit)

    def _forward(self, data: Data, forces: States | None) -> tuple[States, Data, Array]:
        """The filter at the best start, and that start's own distance."""
        origin = jnp.zeros((self.model.H.shape[-1], data.shape[-1]), data.dtype)
        means, innovations = sweeps.forward(self.model, origin, data, forces)
        if self.expected is not None and self.expected[0] is data and forces is None:
            innovations = self.expected[1]
        if self.start is None:
            return means, innovations, jnp.zeros((), data.dtype)
        start = self._fitted()[0]
        best = -matmul(self.whitened(start.innovations).T, self.whitened(innovations))
        if forces is not None:
            best += matmul(
                lax.collapse(start.means, 0, 2).T, lax.collapse(forces, 0, 2)
            )
        distance = jnp.sum(matmul(start.prior, best) ** 2, axis=0)
        return (
            means + times(start.means, best),
            innovations + times(start.innovations, best),
            distance,
        )

    def solve(self, data: Data, forces: States | None = None) -> tuple[States, Data]:
        """The smoothed means, and the weights `S⁻¹ data`."""
        means, innovations, _ = self._forward(data, forces)
        later, weights = sweeps.backward(self.model, innovations, forces)
        return self.valid * (means + later), self.valid * weights

    def inv_quad(self, data: Data) -> Float[Array, " c"]:
        _, innovations, distance = self._forward(data, None)
        squares = self.model.weights[..., None] * innovations**2
        return self.valid * (distance + jnp.sum(squares, axis=(0, 1)))

    def logdet(self) -> Scalar:
        own = -jnp.sum(jnp.log(jnp.where(self.readings.seen, self.model.weights, 1)))
        return self.valid * (own if self.start is None else own + self._fitted()[1])

    def smoothed(self) -> Smoothed:
        plain = found = sweeps.smoothed(self.model, self.Q)
        # The rounding of N is that of its largest entries, and P multiplies it twice.
        most = jnp.max(found.information, axis=0)
        wide = jnp.any(self.model.narrowed * most > 1e4, axis=1)
        valid = self.valid
        if self.start is None:
            valid *= unless_doubtful(~wide)
        else:
            found = rarely(
                jnp.any(wide),
                lambda: sweeps.across_gaps(self.model, self.Q, plain, wide),
                lambda: plain,
            )
            start = self._fitted()[0]
            later, weights = sweeps.backward(self.model, start.innovations)
            A = start.means + later
            found = Smoothed(
                found.covariances + times(A, A.mT),
                found.variances + jnp.sum(A**2, axis=2),
                found.terms + jnp.sum(A**2, axis=2),
                found.information,
                found.lagged + times(jnp.roll(A, -1, 0), A.mT),
                found.inverse_diagonal - jnp.sum(weights**2, axis=2),
            )
        return Smoothed(*(valid * x for x in found))

    def verify_variances(self, variances: Array, terms: Float[Array, "T d"]) -> Guard:
        """Doubt those that have cancelled, and refuse those that are lost."""
        _, noise, seen = self.readings
        if not noise.shape[1]:
            return 1.0
        known, terms = self.readings.known(), lax.stop_gradient(terms)
        valid = unless_cancelled(jnp.where(known, terms, variances), terms, 1, True)
        least = 16 * roundoff.arithmetic_epsilon(terms.dtype) * terms
        tight = jnp.any(seen & (noise < roundoff.leeway(terms.dtype) * self.scale))
        return valid * require(
            known | tight | ~(jnp.abs(variances) < least), TOO_UNEVEN
        )

    def anchored(
        self,
        shown: Float[Array, "T q d"],
        variances: Float[Array, "T q"],
        terms: Float[Array, "T q"],
        inverse_diagonal: Float[Array, "T p"],
    ) -> Float[Array, "T q"]:
        """The variances of `shown`, with those of tight readings found anew.

        What is read with a noise r has the variance `r − r² S⁻¹`, which keeps its
        digits however far r lies below the `terms` that the smoother subtracts.
        """
        H, noise, seen = self.readings
        own, shown, terms, *readings = lax.stop_gradient(
            (variances, shown, terms, H, noise + self.jitter, seen, inverse_diagonal)
        )
        rounding = 4 * roundoff.arithmetic_epsilon(terms.dtype)
        tight = roundoff.leeway(terms.dtype) * terms

        def read(best: tuple, reading: list) -> tuple:
            h, noise, seen, weight = (x[:, None] for x in reading)
            gain = jnp.sum(shown * h, -1) / roundoff.positive_or_one(jnp.sum(h * h, -1))
            apart = jnp.abs(shown - gain[..., None] * h) > rounding * jnp.abs(shown)
            bound = gain**2 * noise
            better = seen & ~jnp.any(apart, -1) & (bound < best[0])
            found = bound, bound * jnp.maximum(1 - noise * weight, rounding)
            return jax.tree.map(lambda x, y: jnp.where(better, x, y), found, best), None

        def anew() -> Array:
            by_reading = [jnp.swapaxes(x, 0, 1) for x in readings]
            return lax.scan(read, (tight, own), by_reading)[0][1]

        return rarely(jnp.any(own < tight), anew, lambda: own) + (variances - own)

    def settled(self, covariances: Blocks) -> Blocks:
        """With exact zeros for the states that are known."""
        known = self.readings.known()
        fixed = known[:, :, None] | known[:, None]
        return covariances - lax.stop_gradient(fixed * covariances)


def _spread(F: Parts, Q: Parts, P0: Array) -> Vector:
    """About how widely each state varies of its own accord, or else at its start."""
    spread = typical_spread(F, Q)
    first = jnp.abs(dense.diagonal(lax.stop_gradient(P0)))
    borrowed = jnp.where(jnp.any(spread > 0), roundoff.units_of(spread), jnp.inf)
    return jnp.where(spread > 0, spread, jnp.minimum(first, borrowed))


def _narrowed(P0: Array, cap: Vector) -> tuple[Array, Array]:
    """`P0 = narrow + wide wideᵀ`, where `narrow` is at most `diag(cap)`."""
    total = dense.add_diagonal(P0, cap)
    factor = CholeskyFactor.of(total, dense.diagonal(total), Need.SEMIDEFINITE)
    wide = factor.whiten(P0)
    return dense.symmetrize(matmul(factor.whiten(jnp.diag(cap)).T, wide)), wide.T


def _verify_digits(model: Gains, sizes: Array, seen: Array) -> Guard:
    """The rounding of a wide step stays, and must not rival a later variance."""
    weights, widest = lax.stop_gradient((model.weights, jnp.max(sizes, axis=0)))
    loss = jnp.max(jnp.where(seen, weights, 0), axis=0) * widest
    loss = jnp.where(jnp.all(~seen | (weights > 0), axis=0), loss, jnp.inf)
    if effort.is_provisional(loss.dtype, True):
        return unless_cancelled(jnp.ones_like(loss), loss, 1, True)
    return require(~(loss * roundoff.arithmetic_epsilon(loss.dtype) > 0.01), TOO_UNEVEN)


def as_data(rhs: Columns, steps: int, first: int) -> Data:
    """By step, after zeros for the `first` readings of each."""
    own = rhs.reshape(steps, len(rhs) // steps, rhs.shape[1])
    return jnp.pad(own, ((0, 0), (first, 0), (0, 0)))


class ReadingsFactor(Factor):
    """The factor of the last readings of each step, given any that come before them."""

    whole: Smoother
    before: Smoother | None

    @property
    def _first(self) -> int:
        return 0 if self.before is None else self.before.model.weights.shape[-1]

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        steps, p = self.whole.model.weights.shape
        return jax.ShapeDtypeStruct(
            (steps * (p - self._first),), self.whole.jitter.dtype
        )

    def own(self, x: Array) -> Array:
        """The rows of this factor, from an array by step and reading."""
        whole = jnp.broadcast_to(x, (*self.whole.model.weights.shape, *x.shape[2:]))
        return lax.collapse(whole[:, self._first :], 0, 2)

    def _hidden(self, rhs: Columns) -> Columns:
        return ~self.own(self.whole.readings.seen)[:, None] * rhs

    def data(self, rhs: Columns) -> Data:
        steps, _ = self.whole.model.weights.shape
        return as_data(rhs, steps, self._first)

    def solve(self, rhs: Columns) -> Columns:
        return self.own(self.whole.solve(self.data(rhs))[1]) + self._hidden(rhs)

    def inv_quad(self, rhs: Columns) -> Float[Array, " k"]:
        return self.whole.inv_quad(self.data(rhs)) + jnp.sum(self._hidden(rhs) ** 2, 0)

    def logdet(self) -> Scalar:
        logdet = self.whole.logdet()
        return logdet if self.before is None else logdet - self.before.logdet()

    def inverse_diagonal(self) -> Vector:
        hidden = ~self.whole.readings.seen
        return self.own(self.whole.smoothed().inverse_diagonal + hidden)

    def added_jitter(self) -> Vector | None:
        return None if self.whole.start is None else self.own(self.whole.jitter)
