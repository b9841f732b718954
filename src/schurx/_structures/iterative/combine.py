"""The rules that keep whatever is made from an `Iterative` operator matrix-free."""

import jax
from jax import lax

from ..._core import rules
from ..._core.algebra import add
from ..._core.factor import Vector
from ..._core.flat import Flat, convert_with_flat_outside, moved_out
from ..._core.inputs import convert
from ..._core.operator import Operator
from ..._core.products import congruence, multiply
from ..._gaussian.covariance_form import VarianceRequest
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


@rules.variances.register(Iterative)
def _variances_from_draws(prior: Iterative, request: VarianceRequest) -> Vector | None:
    form, variables = request
    like = jax.ShapeDtypeStruct((len(variables),), prior.dtype)
    if not is_worth_estimating(prior.keys, prior.probes, like, max(form.design.shape)):
        return None
    draws = lax.map(lambda key: form.draw(key, 1)[:, 0], prior.keys, batch_size=16)
    return variables.take(mean_square(draws))


@moved_out.register
def _(operator: Iterative) -> Flat | None:
    inner = moved_out(operator.parent)
    return inner and Flat(operator.over(inner.finite), inner.directions)


convert.register(Iterative, convert_with_flat_outside)
