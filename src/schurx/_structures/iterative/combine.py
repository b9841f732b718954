"""The rules that keep whatever is made from an `Iterative` operator matrix-free."""

import dataclasses

import jax.numpy as jnp
from jax import lax

from ..._core import rules
from ..._core.algebra import add, congruence, multiply
from ..._core.evidence import Evidence, Update
from ..._core.factor import Vector
from ..._core.operator import Operator
from ..posterior import Posterior, update_in_data_space
from .factor import is_worth_estimating, mean_square
from .operator import Iterative, bare


@rules.sums.register(Iterative, Operator, priority=100)
def _add(a: Iterative, b: Operator) -> Operator:
    has_the_key = a.keys is None and isinstance(b, Iterative) and b.keys is not None
    return _add(b, a) if has_the_key else a.over(add(a.parent, bare(b)))  # type: ignore[arg-type]


@rules.products.register(Iterative, Operator, priority=100)
def _multiply_left(a: Iterative, b: Operator) -> Operator:
    return a.over(multiply(a.parent, bare(b)))


@rules.products.register(Operator, Iterative, priority=99)
def _multiply_right(a: Operator, b: Iterative) -> Operator:
    return b.over(multiply(a, b.parent))


@rules.congruences.register(Operator, Iterative, priority=100)
def _transform(transform: Operator, cov: Iterative) -> Operator:
    return cov.over(congruence(transform, cov.parent))


class SampledPosterior(Posterior):
    """A posterior whose variances, when they are many, come from its draws."""

    def diagonal(self) -> Vector:
        prior, n = self.prior, max(self.design.shape)
        assert isinstance(prior, Iterative)
        if not is_worth_estimating(prior.keys, prior.probes, self.in_structure(), n):
            return super().diagonal()
        unscaled = dataclasses.replace(self, scale=jnp.ones_like(self.scale))
        draws = lax.map(
            lambda key: unscaled.draw(key, 1)[:, 0], prior.keys, batch_size=16
        )
        return self.scale * mean_square(draws)


@rules.updates.register(Iterative, priority=-90)
def _update(prior: Iterative, evidence: Evidence) -> Update:
    update = update_in_data_space(prior, evidence)

    def posterior() -> tuple[Vector, Operator]:
        shift, cov = update.posterior()
        return shift, SampledPosterior(**vars(cov))

    return Update(posterior, update.log_evidence)
