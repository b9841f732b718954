"""Readings of a grid's cells, and all the posterior variances at once."""

import jax.numpy as jnp

from ..._core import rules
from ..._core.diagonal import Diagonal
from ..._core.factor import Scalar, Vector
from ..._core.inverse import Inverse, softness
from ..._core.operator import Operator
from ..._core.refusal import unless_cancelled
from ..._gaussian.covariance_form import CovarianceForm, VarianceRequest
from ..._gaussian.evidence import Evidence, Update
from ..._gaussian.posterior import update_in_covariance_form
from ..._gaussian.precision_form import read_variables, with_floor
from ..._numerics import sizes
from ..._numerics.roundoff import arithmetic_epsilon
from .factors import GridFactor, IteratedFactor, SchurFactor
from .operator import Grid, MostlyRead, Uneven, takes_even_noise


def _on_every_cell(evidence: Evidence) -> Evidence | None:
    """Readings of many cells, as a mask."""
    rows = evidence.rows
    few = rows is None or sizes.is_few(len(rows), rows.size)
    return None if few else evidence.by_variable()


@rules.updates.register(Grid | Uneven, priority=10)
def _update(prior: Operator, evidence: Evidence) -> Update | None:
    data = _on_every_cell(evidence)
    return None if data is None else update_in_covariance_form(prior, data)


@rules.updates.register(Inverse, priority=10)
def _update_a_precision(prior: Inverse, evidence: Evidence) -> Update | None:
    """Equal noise on all but a few cells."""
    data, noise = _on_every_cell(evidence), evidence.noise
    if data is None or prior.free is not None or sizes.is_small_grid(prior.shape[0]):
        return None
    seen, even = data.mask, isinstance(noise, Diagonal) and noise.uniform
    if not even or seen.most_gaps is None or not sizes.has_few_gaps(seen.most_gaps):
        return None
    if not takes_even_noise(prior.precision):
        return None
    assert isinstance(data.noise, Diagonal)
    floored = with_floor(data.noise, jnp.min(softness(prior.without_gain().precision)))

    def with_weights(precision: Operator, weight: Scalar) -> Operator:
        return MostlyRead.of(precision, weight, seen)

    return read_variables(prior, data.replace(noise=floored), with_weights)


@rules.variances.register(Grid | Uneven)
def _variances(prior: Operator, request: VarianceRequest) -> Vector | None:
    """By the identity `K − K M⁻¹ K = N − N M⁻¹ N` for `M = K + N`."""
    form, variables = request
    factor, rows, noise = form.factor, form.evidence.rows, form.evidence.variances
    if rows is None or rows.index is not None or noise is None or request.is_small:
        return None
    if isinstance(factor, IteratedFactor):
        return CovarianceForm(prior, form.evidence, factor.as_dense()).one_by_one(
            variables
        )
    if not isinstance(factor, GridFactor | SchurFactor):
        return None
    in_gaps = factor.gap_variances() if isinstance(factor, SchurFactor) else 0.0
    found = jnp.where(rows.flags(), form.read_variances(), in_gaps - noise)
    # Noise so wide that the identity loses its digits leaves the prior as it was.
    own = prior.magnitude()
    idle = arithmetic_epsilon(own.dtype) * noise > 1e-4 * own
    valid = unless_cancelled(own, noise)
    return valid * variables.take(jnp.where(idle, prior.diagonal(), found))
