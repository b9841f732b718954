"""The update of a prior whose parts make one sparse precision: a latent Gaussian model.

The covariance form would take a solve for each reading, and a dense factor of them all.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp

from ..._core import general, rules
from ..._core.algebra import Sum
from ..._core.dense import Dense
from ..._core.diagonal import Diagonal
from ..._core.factor import Factor, Need, Scalar, Vector, frozen
from ..._core.general import densified, factor_of, holding
from ..._core.inverse import Inverse, precision_factor
from ..._core.operator import Operator
from ..._core.products import Congruence, congruence
from ..._core.refusal import (
    PRECISION,
    SINGULAR,
    about,
    guard_of,
    require,
    unless_doubtful,
)
from ..._core.rows import Rows
from ..._gaussian.constrained import Constrained, under_constraints
from ..._gaussian.evidence import LOG_2PI, Evidence, Readings, Update, guarded_update
from ..._gaussian.precision_form import (
    informed,
    noise_weight,
    read_combinations,
    read_variables,
    weighable,
)
from ..._gaussian.rewritten import Rewritten
from ..._gaussian.update import general_update
from ..._numerics import effort, roundoff, sizes
from ..._numerics.effort import Effort
from ..._numerics.regularise import exceeds
from .field import Field, as_field
from .flatten import if_sparse, sparse_product, worthwhile
from .operator import NotSparse, Sparse, as_sparse


@functools.singledispatch
def as_mapped(prior: Operator, most: int) -> tuple[Sparse | None, Operator]:
    """The prior as a sparse map, if it needs one, of a field."""
    return None, prior


@as_mapped.register
def _(prior: Congruence, most: int) -> tuple[Sparse, Operator]:
    return as_sparse(prior.transform, most), prior.cov


class Latent(NamedTuple):
    """The variables are `transform z`, for a field z that the evidence reads."""

    transform: Sparse | None
    field: Field
    precision: Sparse
    evidence: Evidence
    by_index: bool
    """Whether the readings were given by index, and so have since been reordered."""

    @classmethod
    def of(cls, prior: Operator, evidence: Evidence) -> "Latent | None":
        """None unless its entries are fewer than those of the readings' covariance."""
        m, n = evidence.design.shape
        if sizes.is_small_graph(min(m, n)):
            return None
        return if_sparse(lambda: cls._of(prior, evidence, worthwhile(m)))

    @classmethod
    def _of(cls, prior: Operator, evidence: Evidence, most: int) -> "Latent":
        transform, prior = as_mapped(prior, most)
        data = evidence.by_variable() or evidence
        most = min(most, worthwhile(prior.shape[0]))
        field = as_field(prior, most)
        precision = as_sparse(field.held, most)
        if field.absent is not None:
            precision = precision.plus_diagonal(-field.absent.astype(prior.dtype))
        if transform is not None or data.rows is None or data.variances is None:
            if data.noise is None or isinstance(data.noise, Dense):
                raise NotSparse("The data have no sparse precision.")
            design = as_sparse(data.design, most)
            design = sparse_product(design, transform, most) if transform else design
            data = data.replace(design=design)
        return cls(
            transform, field, precision, data, evidence.by_variable() is not None
        )

    def may_fail(self) -> bool:
        """Whether a singular block or very tight rows could defeat a valid model."""
        tight = self.evidence.rows is None and not self.evidence.loose
        return self.field.doubtful or tight

    def update(self) -> Update:
        """Its posterior holds a factor, and must not leave this call."""
        field, evidence = self.field, self.evidence
        # The parts are quicker to factorise than the whole. Only the evidence reads it.
        prior = field.cov(holding(self.precision, precision_factor(field.held)))
        unconstrained = prior.field if isinstance(prior, Constrained) else prior
        assert isinstance(unconstrained, Inverse)
        if evidence.rows is None:
            inner, evidence = _read_combinations(unconstrained, evidence)
        else:
            inner = read_variables(unconstrained, evidence, keep_factor=True)
        if isinstance(prior, Constrained):
            inner = under_constraints(prior, inner, evidence, keep_factor=True)

        def posterior() -> tuple[Vector, Operator]:
            shift, cov = inner.posterior()
            if self.transform is None:
                return shift, cov
            moved = general.times(self.transform, shift)
            return guard_of(shift) * moved, congruence(self.transform, cov)

        def log_evidence() -> Scalar:
            flat = (
                0 if field.absent is None else jnp.sum(field.absent, dtype=prior.dtype)
            )
            return inner.log_evidence() + 0.5 * flat * LOG_2PI

        def weights() -> Readings:
            miss = evidence.after(inner.posterior()[0]).residual[:, None]
            return noise_weight(evidence).matmul(miss)[:, 0]

        return Update(posterior, log_evidence, None if self.by_index else weights)


def _read_combinations(prior: Inverse, given: Evidence) -> tuple[Update, Evidence]:
    """Also the evidence, with exact rows as springs.

    The sum is never stored, so a careful attempt gives tight readings all its digits.
    """
    dtype, independent = prior.dtype, given.variances is not None
    if not independent or effort.input_dtype(dtype) == dtype:
        found = read_combinations(prior, given, keep_factor=True)
        if independent and effort.is_provisional(dtype):
            found = guarded_update(found, unless_doubtful(~given.has_exact_rows()))
        return found, weighable(prior, given)
    with effort.in_own_digits():
        evidence = weighable(prior, given)
        found = read_combinations(prior, given, keep_factor=True)
    cov, rounded = frozen((found.posterior()[1], prior.precision))
    clear = exceeds(cov.matmul, rounded.magnitude(), 4 * roundoff.epsilon(dtype))
    with about(PRECISION):
        return guarded_update(found, require(clear, SINGULAR)), evidence


def _informed(precision: Operator, design: Operator) -> Operator:
    """The structure of the posterior precision."""
    unit = Diagonal(jnp.ones(design.shape[0], design.dtype), None, True)
    return informed(precision, design, unit)


def _has_a_fallback(evidence: Evidence) -> bool:
    """Whether the covariance form fits. It takes singular blocks and exact rows too."""
    m, n = evidence.design.shape
    pooled = sizes.is_tall(m, n) and sizes.is_quick_to_check(n)
    return sizes.fits_in_reserve(m, m) or (pooled and evidence.rows is None)


def _in_this_attempt(
    prior: Operator, evidence: Evidence, model: Latent | None
) -> Update:
    if model is not None and not (model.may_fail() and _has_a_fallback(evidence)):
        return model.update()
    if model is not None and not effort.reached(Effort.DENSE):
        found, data = model.update(), model.evidence
        if data.rows is not None or data.variances is None:
            return found
        valid = unless_doubtful(~data.has_exact_rows())
        return guarded_update(found, valid)._replace(weights=found.weights)
    # A structure would be compiled again for each product with it.
    whole = model is not None and sizes.fits_in_reserve(*prior.shape)
    return general_update(Dense(densified(prior), True) if whole else prior, evidence)


class LatentPosterior(Rewritten):
    """Each call assembles the posterior precision again, in its own arithmetic."""

    def _write(self) -> Operator:
        model = Latent.of(self.prior, self.model)
        return _in_this_attempt(self.prior, self.model, model).posterior()[1]

    def factor(self, need: Need) -> Factor:
        written = self._written()
        assert written is not None
        return factor_of(written, need)

    def plan(self) -> str:
        model = Latent.of(self.prior, self.model)
        assert model is not None
        count, total = (
            model.field.count,
            _informed(model.precision, model.evidence.design),
        )
        return f"one sparse precision, and {count} constraints; {total.plan()}"


@as_field.register
def _(cov: LatentPosterior, most: int) -> Field:
    written = cov._written()
    assert written is not None
    return as_field(written, most)


def latent_update(prior: Operator, evidence: Evidence) -> Update | None:
    model = Latent.of(prior, evidence)
    if model is None:
        return None
    found = _in_this_attempt(prior, evidence, model)

    def posterior() -> tuple[Vector, Operator]:
        shift = found.posterior()[0]
        valid = jnp.asarray(guard_of(shift), shift.dtype)
        data = evidence.without_data()
        return shift, LatentPosterior(prior, data, Rows(len(shift)), valid, None)

    def factorised() -> Operator:
        return found.posterior()[1]

    return Update(posterior, found.log_evidence, found.weights, factorised)


def _turns_dense(prior: Operator, evidence: Evidence) -> bool:
    """Whether no structure would survive in the form that the prior is given in."""
    (m, n), design = evidence.design.shape, evidence.design
    if isinstance(design, Dense) or sizes.is_small_graph(min(m, n)):
        return False
    if evidence.rows is not None:
        stuck = type(prior) is Sum and not _has_a_fallback(evidence)
        return stuck or isinstance(prior, Congruence | LatentPosterior)
    if evidence.some_exact and _has_a_fallback(evidence):
        return False
    if isinstance(prior, Inverse):
        total = _informed(prior.precision, design)
        return any(isinstance(x, Sum) for x in (total, *total.children()[:1]))
    tall = isinstance(design, Sparse) and m > n
    return tall or isinstance(congruence(design, prior), Congruence)


@rules.updates.register(Operator, priority=-10)
def _update(prior: Operator, evidence: Evidence) -> Update | None:
    return latent_update(prior, evidence) if _turns_dense(prior, evidence) else None
