"""Readings of a grid's cells, and all the posterior variances at once."""

import dataclasses
import functools

import equinox as eqx
import jax.numpy as jnp

from ..._core import rules
from ..._core.evidence import Evidence, Update
from ..._core.factor import Vector
from ..._core.operator import Operator, clip_variance
from ..._core.refusal import require
from ..._numerics.roundoff import epsilon
from ..diagonal import Diagonal
from ..posterior import (
    Posterior,
    innovation_cov,
    update_by_mask,
    update_in_data_space,
)
from .factors import GridFactor, IteratedFactor, SchurFactor
from .operator import Grid, Uneven, is_few

# So many variances are worth one iterative solve each.
_FEW_SOLVES = 256

TOO_NOISY = (
    "The noise is so much wider than the prior that rounding loses the posterior "
    "variances. Use float64, or leave those readings out with `mask`."
)


class GridPosterior(Posterior):
    """The posterior of a grid given a reading of each cell that is not masked out."""

    method: str = eqx.field(static=True, default="")

    def _all_variances(self) -> Vector | None:
        """By the identity `K − K M⁻¹ K = N − N M⁻¹ N` for `M = K + N`."""
        factor, noise = self.innovation, self.noise
        if not isinstance(factor, GridFactor | SchurFactor):
            return None
        in_gaps = factor.gap_variances() if isinstance(factor, SchurFactor) else 0.0
        if noise is None:
            return jnp.broadcast_to(in_gaps, self.keep.size).astype(self.dtype)
        if not isinstance(noise, Diagonal):
            return None
        own = noise.diagonal()
        seen = own * (1 - own * factor.inverse_diagonal())
        clear = epsilon(self.dtype) * own <= 1e-4 * self.prior.magnitude()
        keep = True if self.mask is None else self.mask.keep
        return require(clear, TOO_NOISY) * jnp.where(keep, seen, in_gaps - own)

    def diagonal(self) -> Vector:
        if isinstance(self.innovation, IteratedFactor) and len(self.keep) > _FEW_SOLVES:
            return dataclasses.replace(
                self, innovation=self.innovation.as_dense()
            ).diagonal()
        variances = self._all_variances()
        if variances is None:
            return super().diagonal()
        magnitude = self.prior.magnitude()
        return self.scale * self.keep.take(clip_variance(variances, magnitude))

    def plan(self) -> str:
        return f"lazy posterior that reuses the factor of the data: {self.method}"


def grid_update(
    prior: Operator, evidence: Evidence, kind: type[GridPosterior]
) -> Update:
    """The usual update, with a covariance of this kind."""
    method = innovation_cov(prior, evidence).plan()
    return update_in_data_space(prior, evidence, functools.partial(kind, method=method))


@rules.updates.register(Grid | Uneven, priority=12)
def _place_on_the_grid(prior: Operator, evidence: Evidence) -> Update | None:
    picked = evidence.selection
    return None if picked is None or is_few(picked) else update_by_mask(prior, evidence)


@rules.updates.register(Grid | Uneven, priority=10)
def _update(prior: Operator, evidence: Evidence) -> Update | None:
    picked = evidence.selection
    if picked is None or picked.index is not None:
        return None
    return grid_update(prior, evidence, GridPosterior)
