"""Readings of single variables, where the prior is diagonal apart from a low rank."""

import jax.numpy as jnp

from .._core import rules
from .._core.dense import Dense
from .._core.diagonal import Diagonal
from .._core.factor import Need, Scalar, Vector
from .._core.general import dense_root, factor_of
from .._core.low_rank import LowRankUpdate
from .._core.operator import Operator
from .._core.refusal import about, guard_of
from .._core.restriction import masked, principal
from .._core.rows import Rows
from .._core.woodbury import WoodburyFactor
from .._core.zero import Zero
from .._numerics.dense import matmul
from .._numerics.polar import symmetric_root
from .._numerics.roundoff import positive_or_one, raised_to
from .covariance_form import innovation_cov
from .evidence import Evidence, Update


def _kept_share(prior: Vector, data: Evidence) -> Vector:
    """The share of each independent prior variance that a reading leaves."""
    noise = data.variances
    assert noise is not None
    share = noise / positive_or_one(prior + noise)
    return jnp.where(data.seen, share, 1)


@rules.updates.register(Diagonal, priority=20)
def _update_diagonal(prior: Diagonal, evidence: Evidence) -> Update | None:
    data = evidence.by_variable()
    if data is None:
        return None
    own = raised_to(prior.diagonal(), 0)
    innovation = innovation_cov(Diagonal(own), data)

    def posterior() -> tuple[Vector, Operator]:
        factor = innovation.factor(Need.SEMIDEFINITE)
        weights = factor.inverse_diagonal() * data.residual
        kept = own * data.verify_fit(factor, weights, innovation.magnitude())
        return kept * weights, Diagonal(kept * _kept_share(own, data), None, True)

    def log_evidence() -> Scalar:
        with about("covariance"):
            return data.log_density(innovation.factor(Need.DEFINITE))

    return Update(posterior, log_evidence)


def over_diagonal(operator: LowRankUpdate) -> LowRankUpdate | None:
    merged = operator.merged()
    usable = isinstance(merged.base, Diagonal) and 0 < merged.rank < merged.shape[0]
    return merged if usable else None


@rules.updates.register(LowRankUpdate, priority=20)
def _update_low_rank(nested: LowRankUpdate, evidence: Evidence) -> Update | None:
    """They change the diagonal and the core, and not the rank."""
    prior, data, picked = over_diagonal(nested), evidence.by_variable(), evidence.rows
    if prior is None or data is None or picked is None:
        return None
    own, whole = prior.base.diagonal(), innovation_cov(prior, data)
    # Variables that were not read add nothing to the factor but its size.
    listed = picked.listed()
    rows = listed if listed.unique and len(listed) > prior.rank else Rows(len(own))
    innovation = principal(whole, rows)
    assert isinstance(innovation, LowRankUpdate)
    read = data if rows.index is None else evidence

    def factor(need: Need) -> WoodburyFactor:
        with about("covariance"):
            return innovation.woodbury(need)

    def posterior() -> tuple[Vector, Operator]:
        solver = factor(Need.SEMIDEFINITE)
        weights, coefficients = solver.split(read.residual[:, None])
        valid = read.verify_fit(solver, weights[:, 0], innovation.magnitude())
        shift = own * rows.spread(weights[:, 0]) + matmul(prior.U, coefficients)[:, 0]
        share, (basis, core) = _kept_share(own, data), solver.graded_posterior()
        valid *= guard_of(core)
        if nested.is_bare() and prior.positive:
            # With the symmetric root, the columns are a transform filter's ensemble.
            root = matmul(basis, dense_root(Dense(core)).root())
            columns = matmul(prior.U, valid * symmetric_root(root))
            exact = data.noise is None or evidence.some_exact
            cov = LowRankUpdate(0, data.settled(columns) if exact else columns)
            return valid * shift, cov
        cov = LowRankUpdate(
            Diagonal(share * own, None, prior.base.semidefinite),
            share[:, None] * matmul(prior.U, basis),
            valid * core,
            positive=prior.positive and prior.base.semidefinite,
        )
        return valid * shift, cov

    return Update(posterior, lambda: read.log_density(factor(Need.DEFINITE)))


@rules.updates.register(Zero, priority=20)
def _update_nothing(prior: Zero, evidence: Evidence) -> Update | None:
    """Data that are all noise, which is what a trend on its own leaves."""
    if evidence.noise is None:
        return None
    with about("covariance"):
        factor = factor_of(masked(evidence.noise, evidence.mask), Need.DEFINITE)
    shift = jnp.zeros(prior.size, prior.dtype)
    return Update(lambda: (shift, prior), lambda: evidence.log_density(factor))
