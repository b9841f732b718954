"""A prior that is made of posteriors, written out so that updates do not nest."""

import jax.numpy as jnp

from .._core import rules
from .._core.algebra import Scaled, Sum, add, scale
from .._core.dense import Dense
from .._core.dense_factor import CholeskyFactor
from .._core.factor import frozen
from .._core.general import dense_root
from .._core.inverse import Inverse
from .._core.low_rank import LowRankUpdate
from .._core.operator import Operator
from .._core.products import Congruence, congruence
from .._core.refusal import Guard, require
from .._core.restriction import principal
from .._core.square_root_factor import SquareRootFactor
from .._numerics import roundoff, sizes
from .covariance_form import TOO_VAGUE, innovation_cov
from .evidence import Evidence, Update, guarded_update
from .posterior import Posterior
from .update import update
from .written_out import written_out

Combination = Sum | Scaled | Congruence | LowRankUpdate


def _posteriors_in(operator: Operator) -> list[Posterior]:
    if isinstance(operator, Posterior):
        return [operator]
    children = operator.children() if isinstance(operator, Combination) else []
    return [found for child in children for found in _posteriors_in(child)]


@rules.updates.register(Combination, priority=30)
def _update_a_combination(prior: Operator, evidence: Evidence) -> Update | None:
    plain, valid = unnested(prior, evidence)
    return None if plain is prior else guarded_update(update(plain, evidence), valid)


def unnested(prior: Operator, evidence: Evidence) -> tuple[Operator, Guard]:
    """A posterior that was scaled, mapped or added to, written out if it can be.

    If not, there is one level of nesting, which the next update leaves as it is.
    """
    (m, n), posteriors = evidence.design.shape, _posteriors_in(prior)
    if not posteriors:
        return prior, 1.0
    plain = prior if sizes.is_small(n) else _with_downdates(prior)
    # So many readings of a lazy posterior need an array of that size in any case.
    formed = 2 * m > n and sizes.fits_in_reserve(n, n) and _posteriors_in(plain)
    if sizes.is_small(n) or formed:
        return written_out(prior), 1.0
    if plain is prior:
        return prior, 1.0
    return plain, _verify_downdates(plain, posteriors, evidence)


def _with_downdates(operator: Operator) -> Operator:
    """The operator with each posterior of few readings as a low-rank downdate."""
    if isinstance(operator, Posterior):
        return _as_a_downdate(operator)
    children = operator.children() if isinstance(operator, Combination) else []
    parts = list(map(_with_downdates, children))
    if all(part is child for part, child in zip(parts, children, strict=True)):
        return operator
    if isinstance(operator, Sum):
        return add(*parts)
    if isinstance(operator, Congruence):
        return congruence(*parts)
    if isinstance(operator, Scaled):
        return scale(*parts, operator.scalar)  # type: ignore[call-arg]
    assert isinstance(operator, LowRankUpdate)
    return operator.over(parts[0])


def _as_a_downdate(cov: Posterior) -> Operator:
    precision = cov.inverse()
    if precision is not None:
        return Inverse(precision).promised()
    m, n = cov.model.design.shape
    few = sizes.is_tiny(m) or sizes.is_few(m, n)
    if isinstance(cov.prior, Inverse) or type(cov) is not Posterior or not few:
        return cov
    form = cov.form()
    factor = form.factor
    if not isinstance(factor, CholeskyFactor | SquareRootFactor):
        factor = dense_root(form.innovation)
    gains = factor.whiten(form.cross(cov.kept))
    return LowRankUpdate(principal(cov.prior, cov.kept), gains.T, -cov.guard())


def _verify_downdates(
    plain: Operator, posteriors: list[Posterior], evidence: Evidence
) -> Guard:
    """A downdate is stored rounded, and that must not rival what it leaves."""
    views = [plain] if plain._has_cheap_diagonal() else []
    if isinstance(evidence.design, Dense):
        views.append(innovation_cov(plain, evidence))
    exact = jnp.any(jnp.array([each.model.has_exact_rows() for each in posteriors]))
    valid: Guard = 1.0
    for view in map(frozen, views):
        least = 4 * roundoff.epsilon(view.dtype) * view.magnitude()
        valid *= require(exact | ~(view.diagonal() < least), TOO_VAGUE)
    return valid
