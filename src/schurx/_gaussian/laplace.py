"""The Gaussian approximation at the mode, for data that are not Gaussian.

The search for the mode is never differentiated. One more Newton step from there gives
every result, and its derivative in the parameters is that of the mode itself.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from .._core.algebra import guarded
from .._core.checked import checked
from .._core.diagonal import Diagonal
from .._core.factor import Scalar, Vector, frozen
from .._core.flat import Flat
from .._core.foreign import formed_if_short
from .._core.general import extent, times
from .._core.inputs import MatrixLike, VectorLike, as_gaussian, as_mean, common_dtype
from .._core.operator import Operator
from .._core.refusal import Guard, guard_of, is_traced, require, require_finite
from .._core.rows import Rows
from .._numerics import arguments, effort, roundoff, sizes
from .._numerics.arguments import Arrays, moving, put
from .._numerics.promotion import custom_jvp
from .evidence import LOG_2PI, Evidence, Readings
from .laplace_excess import Excess, is_urgent
from .laplace_likelihood import Expansion, Likelihood
from .laplace_search import NO_MODE, find_mode
from .laplace_widening import widened
from .model import as_design
from .update import update, verified_prior

MOST_SPARE_ROWS = 1024


class _Problem(NamedTuple):
    loc: Vector
    cov: Operator
    design: Operator
    likelihood: Likelihood
    rest: Readings | float = 0.0
    """What float32 has rounded off `H x` at the mode."""


class _Approximation(NamedTuple):
    fitted: Readings
    mode: Vector
    cov: Operator
    log_evidence: Scalar


def laplace(
    loc: VectorLike,
    cov: MatrixLike,
    H: MatrixLike | None,
    log_likelihood: Callable[[Readings], Readings],
    *,
    start: VectorLike | None = None,
) -> tuple[Vector, Operator, Scalar]:
    """The mode, covariance and log evidence of the Laplace approximation.

    With W minus the second derivatives of `log_likelihood` at the mode, the covariance
    is `(cov⁻¹ + Hᵀ W H)⁻¹`, in the form that `observe` gives it. Each Newton step costs
    one `observe`. All three results can be differentiated in `loc`, `cov`, `H` and the
    arrays that `log_likelihood` closes over. A search that finds no maximum is refused.

    Args:
        loc: The prior mean: a scalar or `(n,)`.
        cov: The prior covariance, n × n. It may be singular or flat.
        H: An m × n matrix, m indices (repeats allowed), a slice, or None for the
            identity.
        log_likelihood: A JAX function from `H x`, shape `(m,)`, to m log-likelihoods.
            Each depends on its own entry alone, and need not be concave.
        start: An x to search from in place of `loc`, such as an earlier mode.

    Examples:
        >>> import jax.numpy as jnp, schurx as sx
        >>> from jax.scipy.stats import poisson
        >>> count = lambda x: poisson.logpmf(3, jnp.exp(x))
        >>> mode, cov, evidence = sx.laplace(0, [[1]], None, count)
        >>> print(mode.round(4), sx.variance(cov).round(4), evidence.round(4))
        [0.7921] [0.3117] -2.52
    """
    dtype = common_dtype(loc, cov, H, start)
    mean, cov = as_gaussian(loc, cov, dtype)
    design, valid = as_design(H, dtype, cov.shape[0], isinstance(cov, Flat))
    m, n = design.shape
    first = None if start is None else as_mean(start, "start", dtype, n).value
    problem = _Problem(mean.value, cov, design, Likelihood.of(log_likelihood, m, dtype))

    at, rest, wanted = _search(*frozen((problem, first)), valid)
    problem = problem._replace(rest=rest)
    if is_traced((at, problem)):
        return _at_the_mode(at, problem, _spare_room(problem))[1:]
    room = min(sizes.rounded_up(int(wanted)), m) if wanted else 0
    return _approximate(at, problem, room, True)[1:]


def _spare_room(problem: _Problem) -> int:
    """How many negative weights a program can provide for, not knowing of any."""
    m = problem.design.shape[0]
    room, height = min(m, MOST_SPARE_ROWS), max(m, extent(problem.cov))
    while room > 1 and not sizes.fits_in_reserve(height, room):
        room //= 2
    return room


def _roles(here: Expansion) -> tuple[Bool[Array, " m"], Bool[Array, " m"]]:
    """The rows whose weight becomes a noise, and whose slope becomes a reading too."""
    weighed = here.weight > here.negligible()
    return weighed, weighed & (here.weight >= here.floor())


def _shares(values: Readings) -> Readings:
    return values / roundoff.positive_or_one(jnp.max(jnp.abs(values), initial=0))


@functools.partial(checked, shortcuts=False)
def _search(
    problem: _Problem, start: Vector | None, valid: Guard
) -> tuple[Readings, Readings, Int[Array, ""]]:
    """`H x` at the mode in two parts, and the rows that need room: 1 for a slope."""
    loc, prior, design, likelihood, _ = problem
    design = formed_if_short(design, prior)
    origin = times(design, loc)
    valid *= require_finite(loc, "loc") * require_finite(origin, "H")
    if start is not None:
        valid *= require_finite(start, "start")
        start = times(design, start)
    unit = Diagonal(jnp.ones_like(origin), None, True)
    every = Evidence(design, origin, origin, unit, Rows(len(origin)))
    valid *= verified_prior(prior, every)
    here, found = find_mode(prior, design, likelihood, valid * origin, start)
    forced = jnp.any(~_roles(here)[1] & (here.slope != 0))
    urgency = _shares(-here.weight)
    faint = jnp.minimum(jnp.maximum(jnp.sum(urgency > 0), forced), _spare_room(problem))
    kind = jnp.finfo(effort.input_dtype(origin.dtype))
    at = valid * found * lax.reduce_precision(here.at, kind.nexp, kind.nmant)
    return at, here.at - at, jnp.maximum(jnp.sum(is_urgent(urgency)), faint)


@functools.partial(checked, shortcuts=False)
def _approximate(
    at: Readings, problem: _Problem, room: int, expected: bool
) -> _Approximation:
    """The prior times the likelihood's quadratic expansion at `at`, integrated."""
    loc, prior, design, likelihood, lost = problem
    design, at = formed_if_short(design, prior), at + lost
    here = likelihood(at)
    fixed = frozen(here)
    weighed, read = _roles(fixed)
    read = read if room else weighed
    # In units of itself, a tiny weight has derivatives that do not overflow.
    unit = 1 / jnp.where(weighed, fixed.weight, 1)
    share = jnp.where(weighed, unit * here.weight, 1)
    noise, slope = unit / share, jnp.where(read, here.slope, 0)
    centre = at - times(design, loc)
    data = weighed * (centre + slope * noise)
    mask, size = Rows(len(at), None, weighed), jnp.abs(lax.stop_gradient(data))
    evidence = Evidence(
        design, data, size, Diagonal(noise, None, True), mask, loose=True
    )

    found = update(prior, evidence)
    scale = slope**2 * noise + weighed * (jnp.log(unit) - jnp.log(share) + LOG_2PI)
    total = found.log_evidence() + jnp.sum(here.value + scale / 2)
    if room:
        # A weight or a slope of zero may still have a derivative.
        rates = likelihood.rates(at)
        rate = jnp.abs(_shares(rates.weight))
        rate *= ~weighed & is_urgent(rate)
        urgency = jnp.maximum(_shares(-fixed.weight), rate)
        excess = Excess(
            design, jnp.where(weighed, 0, -here.weight), urgency, room, expected
        )
        forced = jnp.any(~read & ((fixed.slope != 0) | (rates.slope != 0)))
        shift, cov, rest = widened(found, excess, centre, here.slope - slope, forced)
        total += rest
    else:
        shift, cov = found.posterior()

    mode = loc + shift
    fitted = times(design, mode)
    holds = fixed.predicts(frozen(likelihood)(lax.stop_gradient(fitted)), 0.01)
    valid = guard_of(at) * guard_of(total) * require(holds, NO_MODE)
    valid *= fixed.verify_resolved()
    return _Approximation(
        valid * fitted, valid * mode, guarded(cov, valid), valid * total
    )


def _at_the_mode(at: Readings, problem: _Problem, room: int) -> _Approximation:
    """`_approximate`, differentiated as if `at` followed the mode.

    There a Newton step is level in its starting point. So the mode moves as the step's
    end does, and one factorisation serves that derivative and the results' own.
    """
    leaves, with_leaves = arguments.arrays_of(problem)

    def approximate(at: Readings, leaves: Arrays) -> tuple[_Approximation, Any]:
        result = _approximate(at, with_leaves(leaves), room, False)
        found, others = eqx.partition(result, eqx.is_array)
        return found, eqxi.Static(others)

    def linearised(primals: tuple, tangents: Arrays) -> tuple:
        (at, leaves), places = primals, moving(tangents)
        found, slope = jax.linearize(
            lambda at, some: approximate(at, put(leaves, places, some)),
            followed(at, leaves),
            arguments.at(leaves, places),
        )
        steps = arguments.at(tangents, places)

        def follow(drift: Readings, _: None) -> tuple:
            slopes = slope(drift, steps)
            return slopes[0].fitted, slopes

        # First the mode's drift, and then all else. A loop compiles `slope` once.
        slopes: Any = lax.scan(follow, jnp.zeros_like(at), length=2)[1]
        return found, jax.tree.map(lambda x: x[1], slopes)

    def results_jvp(primals: tuple, tangents: tuple) -> tuple:
        return linearised(primals, tangents[1])

    def followed_jvp(primals: tuple, tangents: tuple) -> tuple:
        return followed(*primals), linearised(primals, tangents[1])[1][0].fitted

    # Only a higher derivative sees that `followed` moves.
    results, followed = custom_jvp(approximate), custom_jvp(lambda at, _: at)
    results.defjvp(results_jvp, symbolic_zeros=True)
    followed.defjvp(followed_jvp, symbolic_zeros=True)
    found, others = results(at, leaves)
    return eqx.combine(found, others.value)
