"""The covariance of a Markov chain, its posteriors, and what is read from them."""

import numbers

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._core import general
from ..._core.algebra import guarded, scale
from ..._core.dense import Dense
from ..._core.directions import Directions
from ..._core.factor import Columns, Factor, Need, Scalar, Vector
from ..._core.flat import Flat, without_zero_rows
from ..._core.general import densified, verified
from ..._core.inputs import (
    MatrixLike,
    as_array,
    as_covariance,
    common_dtype,
    is_operator,
)
from ..._core.operator import Operator
from ..._core.refusal import NOT_SEMIDEFINITE, Guard, about, require
from ..._core.restriction import Masked
from ..._core.rows import Rows
from ..._core.variances import floored_variance
from ..._numerics import dense, effort, roundoff
from ..._numerics.batching import rarely
from ..._numerics.dense import stacked_matmul as times
from ..._numerics.white import split, white_noise
from . import sweeps
from .model import Readings, roots_of, roundings, verify_steps
from .parts import Blocks, Parts, beside, joined, moved
from .smoother import ReadingsFactor, Smoother, as_data
from .sweeps import Data, Smoothed, States

TOO_LATE = (
    "The readings begin so long after the flat start that a mode of `F` has died away "
    "to round-off. Start the chain at the first reading, or give that mode a finite "
    "variance."
)


class StateSpace(Operator):
    """The covariance of the stacked states of `x[t+1] = F[t] x[t] + w[t]`.

    `observe` on it is the Kalman smoother, and `log_evidence` the likelihood. Give `H`
    as indices, a `BlockDiag` or `Kronecker(I, H)`. Every call takes O(Td³) time and
    O(Td²) memory, and no matrix is inverted, so any of them may be singular.

    Args:
        F: The transitions, `(T − 1, d, d)`, or `(d, d)` for the same at every step.
            With one state, each of the three may be a scalar.
        Q: The covariances of w, likewise.
        P0: The covariance of `x[0]`, d × d. `flat` in it is the exact diffuse start.
        steps: T, if neither `F` nor `Q` varies.

    Examples:
        >>> import schurx as sx
        >>> walk = sx.StateSpace([[1]], [[1]], sx.flat([1]), steps=3)
        >>> mean, cov = sx.conditional(0, walk, [0, 2], [0, 1])
        >>> mean.round(6).tolist(), sx.variance(cov).round(6).tolist()
        ([0.5], [0.5])
    """

    F: Parts
    Q: Parts
    P0: Operator
    steps: int = eqx.field(static=True)
    given: Readings | None
    """What a posterior is conditioned on."""
    output: Float[Array, "T q d"] | None
    """Maps each state to the variables of its step. None is the identity."""
    white: Float[Array, "T q"] | None
    """Independent noise that is added to those."""
    horizon: Int[Array, " 2"] | None
    """After a flat start: a step, and how many readings must come by then."""
    declared: bool = eqx.field(static=True)
    _needs_lifting = False

    def __init__(
        self, F: MatrixLike, Q: MatrixLike, P0: MatrixLike, *, steps: int | None = None
    ):
        dtype = common_dtype(F, Q, P0)
        F, Q, P0 = map(_scalar_as_a_matrix, (F, Q, P0))
        self.P0 = _with_zeros_flat(as_covariance(P0, "P0", dtype))
        if not isinstance(steps, numbers.Integral | None):
            raise TypeError(f"`steps` is {steps!r}, but it needs a fixed integer.")
        lengths: set[int] = set() if steps is None else {int(steps)}
        self.F, self.Q = (
            (_as_blocks(value, name, dtype, self.P0.shape[0], lengths),)
            for value, name in ((F, "F"), (Q, "Q"))
        )
        if not lengths:
            raise ValueError("Neither `F` nor `Q` varies, so pass `steps=T`.")
        if len(lengths) > 1 or min(lengths) < 1:
            raise ValueError(
                "`steps` and the lengths of `F` and `Q` must give one number of steps, "
                f"but they give {sorted(lengths)}. T states take T − 1 transitions."
            )
        self.steps, self.declared = lengths.pop(), True
        self.given = self.output = self.white = self.horizon = None

    @property
    def width(self) -> int:
        """The number of variables at each step."""
        return self.P0.shape[0] if self.output is None else self.output.shape[-2]

    @property
    def shape(self) -> tuple[int, int]:
        return self.steps * self.width, self.steps * self.width

    @property
    def dtype(self) -> np.dtype:
        return self.Q[0].dtype

    @property
    def symmetric(self) -> bool:
        return True

    @property
    def semidefinite(self) -> bool:
        return self.declared

    def promised(self) -> Operator:
        return self if self.declared else self.replace(declared=True)

    def transpose(self) -> Operator:
        return self

    def scaled(self, scalar: Scalar) -> Operator | None:
        if self.given is not None:
            return None
        white = None if self.white is None else scalar * self.white
        start = scale(self.P0, scalar)
        Q = tuple(scalar * part for part in self.Q)
        return self.replace(Q=Q, P0=start, white=white, declared=False)

    def _guarded(self, valid: Guard) -> Operator:
        return self.replace(P0=guarded(self.P0, valid))

    def verify(self, need: Need, rows: Rows) -> Guard:
        """Whatever reads the steps checks their symmetry in the same pass."""
        return 1.0 if need is Need.SYMMETRIC else self._verify(True)

    def _verify(self, semidefinite: bool) -> Guard:
        need = Need.SEMIDEFINITE if semidefinite else Need.SYMMETRIC
        with about("`P0`"):
            valid = verified(self.P0, need)
        start = densified(self.P0)
        valid *= verify_steps(self.F, self.Q, start, semidefinite)
        if self.white is None or not semidefinite:
            return valid
        return valid * require(self.white >= 0, NOT_SEMIDEFINITE)

    def outputs(self) -> Float[Array, "T q d"]:
        if self.output is not None:
            return self.output
        return jnp.eye(self.width, dtype=self.dtype)[None]

    def shown(self, states: States) -> Columns:
        own = states if self.output is None else times(self.output, states)
        return lax.collapse(own, 0, 2)

    def _noise(self) -> Vector:
        blank = jnp.zeros((self.steps, self.width), self.dtype)
        return (blank if self.white is None else blank + self.white).ravel()

    def plus_noise(self, blocks: Blocks) -> "StateSpace":
        """With noise that is correlated within a step, as more states."""
        q, (first, rest) = self.width, (blocks[0], blocks[len(blocks) > 1 :])
        forgetful = self.replace(
            F=(jnp.zeros((1, q, q), self.dtype),),
            Q=(rest,),
            P0=Dense(first, True),
            given=None,
            output=None,
            white=None,
            horizon=None,
        )
        return self.plus_chain(forgetful)

    def plus_chain(self, other: "StateSpace") -> "StateSpace":
        """The sum of two independent chains, whose states are set side by side."""

        def padded(chain: StateSpace, before: int, after: int) -> Readings | None:
            widths = (0, 0), (0, 0), (before, after)
            return chain.given and chain.given._replace(
                H=jnp.pad(chain.given.H, widths)
            )

        a, b = self.P0.shape[0], other.P0.shape[0]
        first, second = padded(self, 0, b), padded(other, a, 0)
        whites = [x.white for x in (self, other) if x.white is not None]
        start = joined((densified(self.P0), densified(other.P0)))
        return self.replace(
            F=self.F + other.F,
            Q=self.Q + other.Q,
            P0=Dense(start, True),
            given=first.then(second) if first and second else first or second,
            output=beside([self.outputs(), other.outputs()], 2),
            white=sum(whites[1:], whites[0]) if whites else None,
            horizon=_sooner(self.horizon, other.horizon),
            declared=self.declared and other.declared,
        )

    def without_white(self) -> "StateSpace":
        """The same covariance, with its independent noise held in more states."""
        if self.white is None:
            return self
        blocks = self.white[..., None] * jnp.eye(self.width, dtype=self.dtype)
        return self.replace(white=None).plus_noise(blocks)

    def smoother(
        self,
        more: Readings | None = None,
        need: Need = Need.SEMIDEFINITE,
        data: Data | None = None,
    ) -> Smoother:
        def make() -> Smoother:
            empty = jnp.zeros((1, 0, self.P0.shape[0]), self.dtype)
            given = self.given or Readings(empty, empty[..., 0], empty[..., 0] > 0)
            given = given if more is None else given.then(more)
            # A multiple of either sign still has products and a diagonal.
            valid = self._verify(self.declared or more is not None)
            if more is not None and self.horizon is not None:
                valid *= _verify_horizon(self.horizon, given.seen, self.steps)
            start = dense.symmetrize(densified(self.P0))
            found = Smoother.of(self.F, self.Q, start, given, self.steps, need, data)
            return found._replace(valid=found.valid * valid)

        return effort.once((self, more, need, data), make)

    def matmul(self, x: Columns) -> Columns:
        smoother, forces = (
            self.smoother(),
            x.reshape(self.steps, self.width, x.shape[1]),
        )
        forces = forces if self.output is None else times(self.output.mT, forces)
        data = jnp.zeros((1, smoother.jitter.shape[1], x.shape[1]), self.dtype)
        product = self.shown(self._unless_known(smoother.solve(data, forces)[0]))
        return product if self.white is None else product + self._noise()[:, None] * x

    def _unless_known(self, states: States) -> States:
        if self.given is None:
            return states
        return states - lax.stop_gradient(self.given.known()[..., None] * states)

    def _smoothed(self) -> Smoothed:
        def smooth() -> Smoothed:
            smoother = self.smoother()
            found = smoother.smoothed()
            valid = smoother.verify_variances(found.variances, found.terms)
            return found._replace(
                covariances=valid * smoother.settled(found.covariances),
                variances=valid
                * self._unless_known(found.variances[..., None])[..., 0],
            )

        return effort.once((self, Smoothed), smooth)

    def _between(self, blocks: Blocks, shift: int) -> Float[Array, "T q q"]:
        """Covariances of the states of two steps, as those of their variables."""
        if self.output is None:
            return blocks
        return times(jnp.roll(self.output, -shift, 0), times(blocks, self.output.mT))

    def diagonal(self) -> Vector:
        found = self._smoothed()
        own, shown = found.variances, self.output
        if shown is None:
            shown = jnp.eye(self.width, dtype=self.dtype)[None]
        else:
            own = jnp.sum(times(shown, found.covariances) * shown, 2)
        if self.given is not None:
            terms = lax.stop_gradient(self._terms())
            with about("covariance"):
                own = floored_variance(own.ravel(), terms).reshape(own.shape)
            own = self.smoother().anchored(
                shown, own, terms.reshape(own.shape), found.inverse_diagonal
            )
        return own.ravel() + self._noise()

    def _terms(self) -> Vector:
        terms = self._unless_known(self._smoothed().terms[..., None])
        return (terms if self.output is None else times(self.output**2, terms)).ravel()

    def magnitude(self) -> Vector:
        return self._terms() + jnp.abs(self._noise())

    def _pairs(self, rows: Int[Array, " k"], columns: Int[Array, " k"]) -> Vector:
        found = self._smoothed()
        later, earlier = jnp.maximum(rows, columns), jnp.minimum(rows, columns)
        (s, i), (t, j) = jnp.divmod(later, self.width), jnp.divmod(earlier, self.width)
        own, lagged = (
            self._between(found.covariances, 0),
            self._between(found.lagged, 1),
        )
        near = jnp.where(s == t, own[t, i, j], lagged[t, i, j])
        near += (rows == columns) * self._noise()[rows]
        far = rarely(
            jnp.any(s > t + 1),
            lambda: Operator._pairs(self, rows, columns),
            lambda: jnp.zeros_like(near),
        )
        return jnp.where(s > t + 1, far, near)

    def masked(self, mask: Rows) -> Operator:
        return Masked(self, mask, 1.0, _factor, self.plan())

    def factor(self, need: Need) -> Factor:
        return _factor(Masked(self, Rows(self.shape[0])), need)

    def factor_of_readings(self, readings: Readings, need: Need) -> ReadingsFactor:
        before = None if self.given is None else self.smoother()
        return ReadingsFactor(self.smoother(readings, need), before)

    def log_density(self, readings: Readings, residual: Vector) -> Scalar:
        """That of these readings, in one pass and less its 2π's."""
        first = 0 if self.given is None else self.given.H.shape[1]
        data = as_data(residual[:, None], self.steps, first)
        whole = self.smoother(readings, Need.DEFINITE, data)
        before = 0 if self.given is None else self.smoother().logdet()
        return -0.5 * (whole.inv_quad(data)[0] + whole.logdet() - before)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        """Simulate the chain, and update that draw as in Matheron's rule."""
        start_key, shock_key, noise_key, white_key = split(key, 4)
        T, d, valid = self.steps, self.P0.shape[0], verified(self, Need.SEMIDEFINITE)
        roots = tuple(map(roots_of, self.Q, roundings(self.Q, densified(self.P0))))
        shocks = white_noise(shock_key, (max(T - 1, 1), d, count), self.dtype)
        shocks = moved(roots, shocks, times)
        states = sweeps.propagated(self.F, self.P0.draw(start_key, count), shocks, T)
        if self.given is not None:
            H, noise, seen = self.given
            errors = white_noise(noise_key, (T, H.shape[1], count), self.dtype)
            data = times(H, states) + roundoff.safe_sqrt(noise)[..., None] * errors
            states -= self.smoother().solve(seen[..., None] * data)[0]
        draws = self.shown(self._unless_known(states))
        if self.white is not None:
            spread = roundoff.safe_sqrt(self._noise())[:, None]
            draws += spread * white_noise(white_key, draws.shape, self.dtype)
        return valid * draws

    def plan(self) -> str:
        d = self.P0.shape[0]
        return f"Kalman filter along T = {self.steps} steps of d = {d} states, O(Td³)"

    def _needs_care(self, shortcuts: bool) -> bool:
        return self.dtype == np.float32

    def _subtracts(self) -> bool:
        return self.given is not None

    def _has_cheap_diagonal(self) -> bool:
        return False


def _sooner(first: Array | None, second: Array | None) -> Array | None:
    if first is None or second is None:
        return second if first is None else first
    return jnp.stack([jnp.minimum(first[0], second[0]), first[1] + second[1]])


def _verify_horizon(horizon: Array, seen: Array, steps: int) -> Guard:
    counts = jnp.broadcast_to(jnp.sum(seen, axis=1), (steps,))
    early = jnp.sum(jnp.where(jnp.arange(steps) <= horizon[0], counts, 0))
    return require(early >= jnp.minimum(horizon[1], jnp.sum(counts)), TOO_LATE)


def seen_by_step(mask: Rows, steps: int) -> Array:
    if mask.keep is None:
        return jnp.ones((1, mask.size // steps), bool)
    return mask.keep.reshape(steps, -1)


def _factor(part: Masked, need: Need) -> Factor:
    chain = part.parent
    assert isinstance(chain, StateSpace)
    if not chain.declared and general.may_be_indefinite(part, need):
        return general.dense_factor(part, need)
    blank = jnp.zeros((1, chain.width), chain.dtype)
    noise = blank if chain.white is None else chain.white
    readings = Readings(chain.outputs(), noise, seen_by_step(part.mask, chain.steps))
    return chain.factor_of_readings(readings, need)


def _scalar_as_a_matrix(value: MatrixLike) -> MatrixLike:
    scalar = isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0
    return [[value]] if scalar else value


def _as_blocks(
    value: MatrixLike, name: str, dtype: np.dtype, d: int, lengths: set[int]
) -> Blocks:
    """With a first axis of length 1 if they do not vary, or else noting the steps."""
    if is_operator(value):
        value = densified(as_covariance(value, name, dtype))
    blocks = as_array(value, name, dtype)
    if blocks.ndim not in (2, 3) or blocks.shape[-2:] != (d, d) or d == 0:
        raise ValueError(
            f"`{name}` has shape {blocks.shape}, but beside `P0` it needs ({d}, {d}) "
            f"or (T − 1, {d}, {d})."
        )
    if blocks.ndim == 2:
        return blocks[None]
    lengths.add(len(blocks) + 1)
    return blocks if len(blocks) else jnp.zeros((1, d, d), dtype)


def _with_zeros_flat(start: Operator) -> Operator:
    """The zeros of a precision are flat directions, whether or not they are traced."""
    found = without_zero_rows(start)
    if found is None:
        return start
    return Flat(found[0], Directions(jnp.diag(found[1].astype(start.dtype))))
