"""A posterior as the next prior. k updates must cost no more than k times one.

A posterior multiplies by its prior twice, so nesting them would double the program at
each step. Instead the new evidence joins the old, on the first prior.
"""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag

from .._core import rules
from .._core.dense import Dense, is_dense
from .._core.dense_factor import CholeskyFactor
from .._core.diagonal import Diagonal
from .._core.factor import Scalar, Vector
from .._core.flat import Flat
from .._core.general import densified
from .._core.inverse import Inverse
from .._core.operator import Operator
from .._core.picker import Picker
from .._core.products import multiply
from .._core.restriction import masked, principal
from .._core.rows import Rows
from .._core.unrounded import as_entries, stacked
from .._numerics import sizes
from .data_factor import restored
from .evidence import Earlier, Evidence, Update, guarded_update
from .extension import as_earlier, resized
from .posterior import Posterior, update_in_covariance_form
from .update import condition, update, verified_prior


def _is_large(prior: Operator, evidence: Evidence) -> bool:
    """Whether there are so many rows that only the prior's structure can take them."""
    m, n = evidence.design.shape
    listed = sizes.is_few(m, n) and (evidence.rows is not None or sizes.is_small(m))
    few = sizes.is_tiny(m) or listed or isinstance(evidence.design, Dense)
    return not (few or is_dense(prior) or prior._draws_densely())


@rules.updates.register(Posterior, priority=20)
def _update(cov: Posterior, evidence: Evidence) -> Update | None:
    # On its own, the finite part of a posterior must not bring back what was flat.
    return None if isinstance(cov.prior, Flat) else joined_update(cov, evidence)


def joined_update(cov: Posterior, evidence: Evidence) -> Update | None:
    prior, old, new = cov.prior, cov.model, on_every_variable(evidence, cov.kept)
    large, was_large = _is_large(prior, new), _is_large(prior, old)
    if was_large and not large:
        return None  # One level of nesting, which the next update joins.
    natural = isinstance(prior, Inverse) and new.by_variable() is not None
    both = None if (large and not was_large) or natural else _stacked(old, new, large)
    if both is None and was_large:
        return None

    def joined() -> tuple[Vector, Operator]:
        if both is not None:
            data = resized(both, cov.room)
            earlier = _earlier_work(cov, len(data.mask) - len(new.mask))
            if earlier is None or data.variances is None:
                return condition(prior, data).posterior()
            # The old rows were checked when they were factorised.
            found = update(prior, data.replace(earlier=earlier))
            return guarded_update(found, verified_prior(prior, new)).posterior()
        # The order of evidence does not matter, so the structure takes the new first.
        first, between = condition(prior, new).posterior()
        second, result = update(between, old.after(first)).posterior()
        return first + second, result

    def posterior() -> tuple[Vector, Operator]:
        shift, result = joined()
        if isinstance(result, Posterior):
            return cov.kept.take(shift), result.replace(
                kept=cov.kept, complete=cov.complete
            )
        return cov.kept.take(shift), principal(result, cov.kept)

    def log_evidence() -> Scalar:
        if not large and cov._is_proper():
            return update_in_covariance_form(cov, evidence).log_evidence()
        before = update(prior, old).log_evidence()
        if both is not None:
            return condition(prior, both).log_evidence() - before
        first = condition(prior, new)
        shift, between = first.posterior()
        return (
            first.log_evidence()
            + update(between, old.after(shift)).log_evidence()
            - before
        )

    return guarded_update(Update(posterior, log_evidence), cov.guard())


def _earlier_work(cov: Posterior, rows: int) -> Earlier | None:
    """The stored factor, for old readings that now take up so many rows."""
    stored, old = cov.innovation, cov.model
    base = cov.prior.finite if isinstance(cov.prior, Flat) else cov.prior
    if stored is None or not isinstance(stored.factor, CholeskyFactor):
        return None
    if isinstance(base, Inverse) or sizes.is_tiny(len(old.mask)):
        return None
    factor = restored(stored, base, old)
    assert isinstance(factor, CholeskyFactor)
    return None if old.variances is None else as_earlier(factor, old, rows)


def on_every_variable(evidence: Evidence, kept: Rows) -> Evidence:
    """Evidence on some of a prior's variables, as evidence on all of them."""
    design = evidence.design
    if kept.index is None:
        return evidence
    if isinstance(design, Picker):
        design = design.replace(rows=design.rows.within(kept))
    elif isinstance(design, Dense):
        design = jax.tree.map(lambda x: kept.spread(x.T).T, as_entries(design))
    else:
        design = multiply(design, Picker(kept, design.dtype))
    return evidence.replace(design=design, distinct=evidence.distinct and kept.unique)


def _stacked(old: Evidence, new: Evidence, large: bool) -> Evidence | None:
    """Both as one, unless that takes a large array that neither holds."""
    design: Operator | None = None
    noisy = not (old.known_exact or new.known_exact)
    if large and noisy and (old.rows is None or new.rows is None):
        top, bottom = old.by_variable() or old, new.by_variable() or new
        design = rules.stacks(top.design, bottom.design)
        old, new = (old, new) if design is None else (top, bottom)
    pair, n, dtype = (old, new), old.design.shape[1], old.design.dtype
    m = sum(len(each.mask) for each in pair)

    if old.rows is not None and new.rows is not None:
        index = jnp.concatenate([old.rows.indices(), new.rows.indices()]).astype(
            jnp.int32
        )
        design = Picker(Rows(n, index, unique=False), dtype)
    elif design is None:
        held = any(isinstance(each.design, Dense) for each in pair)
        if not (held or sizes.fits_in_reserve(m, n)):
            return None
        design = stacked(old.design, new.design)

    noise: Operator | None = None
    variances = [x for x in (old.variances, new.variances) if x is not None]
    if len(variances) < 2:
        if not sizes.fits_in_reserve(m, m):
            return None
        blocks = (each.noise or Diagonal(0 * each.residual) for each in pair)
        matrices = map(densified, map(masked, blocks, (old.mask, new.mask)))
        noise = Dense(block_diag(*matrices), True)
    elif old.noise or new.noise:
        noise = Diagonal(jnp.concatenate(variances), None, True)

    unmasked = old.mask.keep is None and new.mask.keep is None
    mask = Rows(m, None, None if unmasked else jnp.concatenate([old.seen, new.seen]))
    residual = jnp.concatenate([old.residual, new.residual])
    size = jnp.concatenate([old.size, new.size])
    return Evidence(design, residual, size, noise, mask, some_exact=not noisy)
