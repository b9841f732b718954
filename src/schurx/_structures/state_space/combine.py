"""The rules that keep a chain a chain: sums, maps and updates."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._core import rules
from ..._core.algebra import Scaled, add, guarded, scale
from ..._core.diagonal import Diagonal
from ..._core.factor import Need, Scalar, Vector
from ..._core.general import factor_of
from ..._core.inverse import divisible_gain
from ..._core.operator import Operator
from ..._core.refusal import Guard, guard_of, require
from ..._core.restriction import Submatrix, principal
from ..._gaussian.evidence import LOG_2PI, Evidence, Update
from ..._gaussian.feedback import on_every_variable
from ..._gaussian.update import update
from ..._numerics import effort, sizes
from ..._numerics.dense import stacked_matmul as times
from .model import Readings, by_step, diagonal_by_step
from .operator import StateSpace, seen_by_step

ACROSS_STEPS = (
    "The blocks of `noise` must each belong to one step of the chain, but the indices "
    "of a block span several. Sort the readings by step, with as many in each."
)


@rules.sums.register(StateSpace, Operator, priority=10)
def _add(a: StateSpace, b: Operator) -> Operator | None:
    declared = a.declared and b.semidefinite
    if isinstance(b, StateSpace):
        return a.plus_chain(b) if a.steps == b.steps else None
    if isinstance(b, Diagonal):
        white = diagonal_by_step(b, a.steps)
        return a.replace(
            white=white if a.white is None else a.white + white, declared=declared
        )
    blocks = by_step(b, a.steps)
    return None if blocks is None else a.plus_noise(blocks).replace(declared=declared)


@rules.congruences.register(Operator, StateSpace, priority=10)
def _transform(transform: Operator, cov: StateSpace) -> Operator | None:
    blocks = by_step(transform, cov.steps)
    if blocks is None or not blocks.shape[1]:
        return None
    chain = cov.without_white()
    return chain.replace(output=_of_states(blocks, chain))


def _of_states(rows: Array, chain: StateSpace) -> Array:
    return rows if chain.output is None else times(rows, chain.output)


def by_steps(
    prior: StateSpace, evidence: Evidence, blocks_of: Callable = by_step
) -> tuple[StateSpace, Readings, Evidence, Guard] | None:
    """Evidence as independent readings, of a chain that holds any other noise."""
    data, T = evidence.by_variable() or evidence, prior.steps
    (m, _), noise = data.design.shape, data.noise
    valid: Guard = 1.0
    if m % T or not m:
        return None
    H = blocks_of(data.design, T)
    if H is None and data.rows is not None and not sizes.is_small(m):
        step, place = jnp.divmod(data.rows.indices().reshape(T, -1), prior.width)
        H = jax.nn.one_hot(place, prior.width, dtype=prior.dtype)
        if noise is not None and by_step(noise, T) is not None:
            valid = require(step == jnp.arange(T)[:, None], ACROSS_STEPS)
    independent = noise is None or isinstance(noise, Diagonal)
    blocks = None if independent or H is None else blocks_of(noise, T)
    if H is None or not (independent or blocks is not None):
        return None
    chain, seen = prior.without_white(), seen_by_step(data.mask, T)
    H, variances = _of_states(H, chain), jnp.zeros((1, m // T), prior.dtype)
    if isinstance(noise, Diagonal):
        variances = diagonal_by_step(noise, T)
    elif blocks is not None:
        shown = chain.outputs()
        both = seen[:, :, None] & seen[:, None]
        blocks = jnp.where(both, blocks, jnp.eye(m // T, dtype=prior.dtype))
        chain = chain.replace(output=H).plus_noise(blocks)
        H = chain.outputs()
        chain = chain.replace(output=jnp.pad(shown, ((0, 0), (0, 0), (0, m // T))))
    return chain, Readings(H, variances, seen), data, valid


@rules.updates.register(StateSpace, priority=20)
def _update(prior: StateSpace, evidence: Evidence) -> Update | None:
    parts = by_steps(prior, evidence)
    if parts is None:
        return None
    chain, readings, data, sound = parts

    def solved() -> tuple[Vector, Vector]:
        factor = chain.factor_of_readings(readings, Need.SEMIDEFINITE)
        states, weights = factor.whole.solve(factor.data(data.residual[:, None]))
        weights, scale = factor.own(weights)[:, 0], factor.own(factor.whole.scale)
        valid = sound * data.verify_fit(factor, weights, scale)
        return valid * chain.shown(states)[:, 0], valid * weights

    def posterior() -> tuple[Vector, Operator]:
        shift = effort.once((data,), solved)[0]
        given = readings if chain.given is None else chain.given.then(readings)
        return shift, guarded(
            chain.replace(given=given, declared=True), guard_of(shift)
        )

    def log_evidence() -> Scalar:
        density = chain.log_density(readings, data.residual)
        return sound * (density - 0.5 * data.count * LOG_2PI)

    def weights() -> Vector:
        found, rows = effort.once((data,), solved)[1], evidence.rows
        return found if data is evidence or rows is None else rows.take(found)

    return Update(posterior, log_evidence, weights)


@rules.updates.register(Scaled, priority=20)
def _update_a_multiple(prior: Scaled, evidence: Evidence) -> Update | None:
    """A multiple of a posterior is that of its prior, and of its noise."""
    chain = prior.parent
    if not isinstance(chain, StateSpace) or chain.given is None:
        return None
    gain = divisible_gain(prior.scalar)
    wider = scale(chain.replace(given=None), gain).promised()
    given = chain.given._replace(noise=gain * chain.given.noise)
    return update(wider.replace(given=given), evidence)


@rules.solve_traces.register(StateSpace, StateSpace)
def _trace_with_a_posterior(a: StateSpace, b: StateSpace) -> Scalar | None:
    """Half the curvature of `logdet(A + s² B)`: s scales what a posterior shows.

    A short chain goes column by column, which is far quicker to compile.
    """
    if b.given is None or a.steps != b.steps or sizes.is_small_grid(a.shape[0]):
        return None
    chain, zero = b.without_white(), jnp.zeros((), a.dtype)

    def volume(s: Scalar) -> Scalar:
        both = a.plus_chain(chain.replace(output=s * chain.outputs()))
        return factor_of(both, Need.DEFINITE).logdet()

    def slope(function: Callable, s: Scalar) -> Scalar:
        return jax.jvp(function, (s,), (1 + zero,))[1]

    return 0.5 * slope(lambda s: slope(volume, s), zero)


def _is_part_of_a_chain(part: Submatrix) -> bool:
    principal = part.other_columns is None and part.rows.unique
    return principal and isinstance(part.parent, StateSpace) and not part._is_narrow()


@rules.sums.register(Submatrix, Diagonal, priority=10)
def _add_to_a_part(part: Submatrix, noise: Diagonal) -> Operator | None:
    if not _is_part_of_a_chain(part):
        return None
    spread = Diagonal(part.rows.spread(noise.diagonal()), None, noise.declared)
    return principal(add(part.parent, spread), part.rows)


@rules.updates.register(Submatrix, priority=20)
def _update_a_part(part: Submatrix, evidence: Evidence) -> Update | None:
    if not _is_part_of_a_chain(part) or evidence.by_variable() is None:
        return None
    whole = update(part.parent, on_every_variable(evidence, part.rows))

    def posterior() -> tuple[Vector, Operator]:
        shift, cov = whole.posterior()
        return part.rows.take(shift), principal(cov, part.rows)

    return Update(posterior, whole.log_evidence)
