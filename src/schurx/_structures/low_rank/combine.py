"""The rules that keep a low-rank term low in rank."""

import jax.numpy as jnp
from jax import lax

from ..._core import rules
from ..._core.algebra import add, congruence
from ..._core.evidence import Evidence, Update
from ..._core.factor import Need, Scalar, Vector
from ..._core.operator import Operator
from ..._core.restriction import masked, principal
from ..._core.selection import Selection
from ..._numerics.batching import rarely
from ..._numerics.dense import matmul
from ..._numerics.roundoff import epsilon
from ..dense import Dense
from ..diagonal import Diagonal, kept_share, pooled
from .operator import LowRankUpdate
from .woodbury import WoodburyFactor


@rules.sums.register(LowRankUpdate, Operator, priority=5)
def _add(a: LowRankUpdate, b: Operator) -> Operator:
    return a.over(add(a.base, b))


@rules.congruences.register(Operator, LowRankUpdate, priority=5)
def _transform(transform: Operator, cov: LowRankUpdate) -> Operator:
    return cov.over(congruence(transform, cov.base), transform.matmul(cov.U))


@rules.congruences.register(Dense, Dense | Diagonal, priority=-1)
def _through_a_tall_map(transform: Dense, cov: Dense | Diagonal) -> Operator:
    zero = Diagonal(jnp.zeros((), cov.dtype), transform.shape[0], True)
    d = cov.matrix if isinstance(cov, Dense) else cov.values
    return LowRankUpdate(zero, transform.matrix, d, positive=cov.semidefinite)


def _over_diagonal(operator: LowRankUpdate) -> LowRankUpdate | None:
    flat = operator.merged()
    usable = isinstance(flat.base, Diagonal) and 0 < flat.rank < flat.shape[0]
    return flat if usable else None


@rules.updates.register(LowRankUpdate, priority=20)
def _update(nested: LowRankUpdate, evidence: Evidence) -> Update | None:
    """Readings of single variables change the diagonal and the core, not the rank."""
    prior = _over_diagonal(nested)
    readings = None if prior is None else pooled(evidence)
    if prior is None or readings is None:
        return None
    data, own = readings.evidence, prior.base.diagonal()

    every, picked = Selection(None, len(own)), evidence.selection

    def factor(need: Need, rows: Selection = every) -> WoodburyFactor:
        base = masked(Diagonal(own + readings.variance), data.mask)
        seen = jnp.where(rows.take(data.seen)[:, None], rows.take(prior.U), 0)
        return WoodburyFactor.of(principal(base, rows), seen, prior.core, need)

    def posterior() -> tuple[Vector, Operator]:
        # Variables that were not read add nothing to the factor but its size.
        rows = (
            picked if picked and picked.unique and len(picked) > prior.rank else every
        )
        innovation, residual = factor(Need.SEMIDEFINITE, rows), rows.take(data.residual)
        weights, coefficients = innovation.split(residual[:, None])
        valid = innovation.verify_fit(residual, weights[:, 0], rows.take(data.size))
        shift = own * rows.spread(weights[:, 0]) + matmul(prior.U, coefficients)[:, 0]
        share = kept_share(own, readings)
        cov = LowRankUpdate(
            Diagonal(share * own, None, prior.base.semidefinite),
            share[:, None] * matmul(prior.U, innovation.basis),
            valid * innovation.posterior_core(),
            positive=prior.positive and prior.base.semidefinite,
        )
        return valid * shift, cov

    def log_evidence() -> Scalar:
        return data.log_density(factor(Need.DEFINITE)) + readings.log_remainder()

    return Update(posterior, log_evidence)


@rules.solve_traces.register(Operator, LowRankUpdate, priority=10)
def _solve_trace(a: Operator, b: LowRankUpdate) -> Scalar:
    gram = a.factor(Need.DEFINITE).gram(b.U)
    return rules.solve_traces(a, b.base) + jnp.sum(gram * b.core)


@rules.divergences.register(LowRankUpdate, LowRankUpdate)
def _divergence(first: LowRankUpdate, second: LowRankUpdate) -> Scalar | None:
    p, q = _over_diagonal(first), _over_diagonal(second)
    if p is None or q is None or p.rank != q.rank:
        return None
    factor = WoodburyFactor.of(q.base, q.U, q.core, Need.DEFINITE)
    n = p.shape[0]
    own = jnp.sum(factor.inverse_diagonal() * p.base.diagonal() - 1)
    trace = own + jnp.sum(factor.gram(p.U) * p.core)
    plain = 0.5 * (trace + factor.logdet() - p.logdet())

    # Near zero the formula above is all rounding, though its gradient is still good.
    fixed, p, q, factor = lax.stop_gradient((plain, p, q, factor))
    rounding = epsilon(p.dtype) * (n + jnp.abs(factor.logdet()))

    def second_order() -> Scalar:
        estimate = 0.25 * _squared_distance(p, q, factor)
        return jnp.where(jnp.abs(estimate - fixed) <= 16 * rounding, estimate, fixed)

    value = rarely(fixed < 1e5 * rounding, second_order, lambda: fixed)
    return value + (plain - fixed)


def _squared_distance(
    p: LowRankUpdate, q: LowRankUpdate, factor: WoodburyFactor
) -> Scalar:
    """`tr((Q⁻¹ (P − Q))²)`, from the differences of the parts."""
    change = p.base.diagonal() - q.base.diagonal()
    columns = jnp.concatenate([q.U, p.U - q.U], axis=1)
    core = jnp.block([[p.core - q.core, p.core], [p.core, p.core]])
    solved = factor.solve(columns)
    inner = matmul(core, matmul(columns.T, solved))
    mixed = jnp.sum(core * matmul(solved.T, change[:, None] * solved))
    weight = 1 / q.base.diagonal()
    weighted = weight[:, None] * factor.U
    coupled = matmul(
        factor.posterior_core(), matmul(weighted.T, change[:, None] * weighted)
    )
    own = jnp.sum(change**2 * weight * (2 * factor.inverse_diagonal() - weight))
    return own + jnp.sum(coupled * coupled.T) + 2 * mixed + jnp.sum(inner * inner.T)
