"""Conditioning on `y = H x + ε`, from the arguments to the choice of formula.

Every call that conditions takes the same three steps:

1. Convert and verify each argument.
2. Normalise the evidence: masks, repeated readings, very tall designs.
3. Update, by a closed form if the structure has one, and otherwise in precision form
   or covariance form. A careful attempt turns the latter into square-root form.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._core import rules, twins
from .._core.checked import checked, is_plain
from .._core.dense import Dense, is_dense
from .._core.diagonal import Diagonal
from .._core.factor import Need, Scalar, Vector
from .._core.flat import split_flat
from .._core.foreign import formed_if_short
from .._core.general import times, verified
from .._core.inputs import (
    MatrixLike,
    VectorLike,
    real_array,
)
from .._core.inverse import Inverse
from .._core.operator import Operator
from .._core.picker import Picker
from .._core.products import Congruence
from .._core.refusal import Guard, about, is_traced, require_finite, unless_cancelled
from .._core.restriction import masked
from .._core.rows import Rows
from .._core.unrounded import as_entries
from .._core.variances import verified_variances
from .._numerics import sizes
from .covariance_form import read_cov
from .evidence import Evidence, Update, guarded_update, pooled
from .model import GAPS, Model, converted, for_each_data_set
from .noise import NoiseLike, verified_noise
from .padding import padded
from .posterior import update_in_covariance_form
from .precision_form import update_in_precision_form
from .tall import compressed

T = TypeVar("T")


def observe(
    loc: VectorLike,
    cov: MatrixLike,
    H: MatrixLike | None,
    y: VectorLike,
    noise: NoiseLike | None = None,
    *,
    mask: VectorLike | None = None,
) -> tuple[Vector, Operator]:
    """The posterior mean and covariance of all of x, given `y = H x + ε`.

    With `S = H cov Hᵀ + noise`, they are `loc + cov Hᵀ S⁻¹ (y − H loc)` and the lazy
    `cov − cov Hᵀ S⁻¹ H cov`. That costs O(m³) and m products with `cov`, or O(mn²) when
    the m rows far outnumber the n variables. `inv(Q)` gives `inv(Q + Hᵀ R⁻¹ H)`.

    Args:
        loc: The prior mean: a scalar or `(*batch, n)`.
        cov: The prior covariance, n × n.
        H: An m × n matrix, m indices (repeats allowed), a slice, or None for the
            identity.
        y: The data, `(*batch, m)`. A batch gives a mean for each data set, from one
            factorisation, and one covariance.
        noise: A variance, m variances or a covariance. None makes the data exact.
        mask: True where `y` was seen. The other entries may hold NaN.

    Examples:
        >>> import schurx as sx
        >>> mean, cov = sx.observe([0], [[1]], [0, 0], [1, 2], noise=1)
        >>> print(mean, sx.variance(cov))
        [1.] [0.33333333]
    """
    return _either(_observe, loc, cov, H, y, noise, mask)


def log_evidence(
    loc: VectorLike,
    cov: MatrixLike,
    H: MatrixLike | None,
    y: VectorLike,
    noise: NoiseLike | None = None,
    *,
    mask: VectorLike | None = None,
) -> Scalar:
    """`log N(y | H loc, H cov Hᵀ + noise)`, with the arguments and cost of `observe`.

    Examples:
        >>> import schurx as sx
        >>> round(float(sx.log_evidence([0], [[1]], None, [1], noise=1)), 4)
        -1.5155
    """
    return _either(_log_evidence, loc, cov, H, y, noise, mask)


def impute(
    loc: VectorLike, cov: MatrixLike, values: VectorLike, mask: VectorLike | None = None
) -> tuple[Vector, Operator]:
    """Fill the gaps in `values`. Entries that were seen are kept, with variance 0.

    The result has the full size, so each row of a `vmap` may have its own gaps.

    Args:
        loc: The mean: a scalar or `(*batch, n)`.
        cov: The covariance, n × n.
        values: The data, `(*batch, n)`. Without a mask, NaN marks a gap. A batch
            shares its gaps.
        mask: True where `values` was seen.

    Examples:
        >>> import schurx as sx
        >>> mean, cov = sx.impute([0, 0], [[2, 1], [1, 2]], [1, float("nan")])
        >>> mean.round(6).tolist(), sx.variance(cov).round(6).tolist()
        ([1.0, 0.5], [0.0, 1.5])
    """
    if mask is None:
        array = real_array(values, "values")
        gaps = jnp.isnan(array) if is_traced(array) else np.isnan(array)
        mask = ~gaps.all(tuple(range(gaps.ndim - 1)))
    return _observe(converted(loc, cov, None, values, None, mask, "values"))


# 1. Verify


def verified_evidence(model: Model) -> tuple[Evidence, Guard]:
    """The evidence about `x − loc`, with nothing in the rows that were not seen."""
    design = formed_if_short(model.design, model.cov)
    noise = model.noise
    mask = model.mask
    if isinstance(design, Dense):
        design = jax.tree.map(mask.take, as_entries(design))
    data = model.data.map(mask.take)
    expected = model.loc.map(lambda loc: mask.take(times(design, loc)))
    valid = model.valid * require_finite(data.value, model.name, GAPS[model.name])
    located = require_finite(model.loc.value, "loc")
    valid *= located * require_finite(expected.value, "H")
    residual, size = data.minus(expected), jnp.abs(data.value) + jnp.abs(expected.value)
    if data.rest is not None and not isinstance(design, Picker):
        # The caller gave more digits than a float32 product with `loc` keeps.
        largest = jnp.max(jnp.abs(residual), initial=0)
        valid *= unless_cancelled(largest, jnp.max(size, initial=0))
    if noise is not None:
        if isinstance(noise, Dense) or (
            isinstance(noise, Diagonal) and not noise.uniform
        ):
            noise = masked(noise, mask)
        valid *= verified_noise(noise, mask)
        if noise._has_cheap_diagonal():
            # A mean is judged in posterior deviations, which little noise makes tiny.
            spread = jnp.sqrt(noise.diagonal())
            pull = jnp.abs(residual) * len(mask) ** 0.25
            valid *= unless_cancelled(jnp.where(spread > 0, spread, pull), pull)
    evidence = Evidence(
        design, residual, size, noise, mask, some_exact=model.some_exact
    )
    return evidence, valid


def verified_prior(prior: Operator, evidence: Evidence) -> Guard:
    """Check what the update reads. With no noise, factorising it does the rest."""
    need = Need.SYMMETRIC if evidence.noise is None else Need.SEMIDEFINITE
    rows = evidence.rows
    with about("covariance"):
        if isinstance(prior, Inverse):
            return verified(prior, Need.SEMIDEFINITE)
        parts = split_flat(prior)
        prior = prior if parts is None else parts.finite
        valid = verified_variances(prior)
        if rows is None:
            read = _what_is_read(prior, evidence.design)
            return valid * verified(
                read, need, None if read is prior else evidence.mask
            )
        return valid * verified(
            prior, need, rows.mask() if len(rows) > rows.size else rows
        )


def _what_is_read(prior: Operator, design: Operator) -> Operator:
    """`H K Hᵀ`, or all of K if that is the cheaper to check."""
    m, n = design.shape
    if isinstance(design, Dense) or is_dense(prior) or sizes.is_small(m):
        return read_cov(prior, design)
    read = prior if m > n else read_cov(prior, design)
    return prior if isinstance(read, Congruence) else read


def condition(prior: Operator, evidence: Evidence) -> Update:
    """The update of a prior that has yet to be checked."""
    valid = verified_prior(prior, evidence)
    return guarded_update(update(prior, evidence), valid)


# 2. Normalise, and 3. update


def update(prior: Operator, evidence: Evidence) -> Update:
    """What checked evidence does to a checked prior of zero mean."""

    def choose_a_form(evidence: Evidence) -> Update:
        return closed_form(prior, evidence) or general_update(prior, evidence)

    return pooled(evidence).then(choose_a_form)


def general_update(prior: Operator, evidence: Evidence) -> Update:
    """In covariance form, which asks nothing of the structure."""

    def in_covariance_form(evidence: Evidence) -> Update:
        found = rules.improper_updates(prior, evidence)
        return found or update_in_covariance_form(prior, evidence)

    return compressed(prior, evidence).then(in_covariance_form)


def closed_form(prior: Operator, evidence: Evidence) -> Update | None:
    """The structure's own update, or the precision form, if either applies."""
    found = rules.updates(prior, evidence)
    if found is None and isinstance(prior, Inverse):
        return update_in_precision_form(prior, evidence)
    return found


def _conditioned(model: Model) -> Update:
    evidence, valid = verified_evidence(model)
    return guarded_update(condition(model.cov, evidence), valid)


def _posterior(model: Model, found: Update) -> tuple[Vector, Operator]:
    shift, cov = found.posterior()
    mean = model.loc.value + shift
    if isinstance(model.design, Picker) and (model.noise is None or model.some_exact):
        # What was seen exactly comes back exactly, not just to round-off.
        exact = model.mask.flags() & (
            model.noise is None or model.noise.diagonal() == 0
        )
        rows = model.design.rows.keeping(Rows(len(exact), None, exact))
        counts = rows.spread(jnp.ones_like(model.data.value))
        given = rows.spread(model.data.value) / jnp.maximum(counts, 1)
        mean += lax.stop_gradient(jnp.where(counts > 0, given - mean, 0))
    return mean, cov


@checked
def _observe(model: Model) -> tuple[Vector, Operator]:
    return for_each_data_set(lambda one: _posterior(one, _conditioned(one)), model)


@checked
def _log_evidence(model: Model) -> Scalar:
    def density(one: Model) -> tuple[Scalar, None]:
        return _conditioned(one).log_evidence(), None

    return for_each_data_set(density, model)[0]


@checked
def _both(model: Model) -> tuple[Vector, Operator, Scalar]:
    found = _conditioned(model)
    return *_posterior(model, found), found.log_evidence()


def _either(wanted: Callable[[Model], T], *arguments: Any) -> T:
    """A filter asks for the posterior and the evidence, and they share their work."""
    model = converted(*arguments)
    if not is_traced(model):
        return wanted(padded(model))
    small = sizes.is_small(max(model.design.shape)) and not model.batch
    if not (small and isinstance(model.cov, Dense) and is_plain(model)):
        return wanted(model)
    if (result := twins.claim(wanted, arguments)) is not None:
        return result
    mean, cov, evidence = _both(model)
    if wanted is _observe:
        twins.leave(_log_evidence, arguments, evidence, mean)
        return cast(T, (mean, cov))
    twins.leave(_observe, arguments, (mean, cov), evidence)
    return cast(T, evidence)
