"""The rules that keep Kronecker structure: sums, products, updates and divergences."""

import functools
import math

import jax.numpy as jnp

from ..._core import rules
from ..._core.algebra import add, scale
from ..._core.diagonal import Diagonal
from ..._core.factor import Need, Scalar, Vector
from ..._core.general import factor_of
from ..._core.inverse import Inverse, invert
from ..._core.operator import Operator
from ..._core.products import congruence, multiply
from ..._gaussian.covariance_form import VarianceRequest
from ..._numerics.loops import total
from ..._numerics.roundoff import raised_to
from ..grid import SchurFactor
from .eigenbasis import product
from .operator import Kronecker
from .spectral import SpectralFactor, as_term, is_uniform
from .sums import KroneckerSum, NoisyKronecker, Separable, as_kronecker, on_one_axis


def _on_sides(operator: Operator, sides: tuple[int, ...]) -> Kronecker | None:
    """The operator as square Kronecker factors with these sides, if it is that."""
    if isinstance(operator, Inverse) and operator.free is None:
        precision = _on_sides(operator.precision, sides)
        cov = precision and Kronecker(*map(invert, precision.factors))
        if cov is None or operator.gain is None:
            return cov
        return cov.scaled(operator.gain)
    if isinstance(operator, Kronecker):
        return operator if operator.heights == operator.sides == sides else None
    return as_kronecker(operator, sides) if is_uniform(operator) else None


@rules.sums.register(Kronecker, Kronecker | Diagonal | Inverse)
def _add(a: Kronecker, b: Operator) -> Operator | None:
    other = _on_sides(b, a.sides) if a.square_factors else None
    if other is None:
        return None
    pairs = list(zip(a.factors, other.factors, strict=True))
    busy = [j for j, pair in enumerate(pairs) if not all(map(is_uniform, pair))]
    if len(busy) > 1:
        return NoisyKronecker(a, b if is_uniform(b) else other)
    # Both are identities on every other axis, so they add on this one.
    axis, parts = busy[0] if busy else 0, []
    for each in (a, other):
        rest = as_term(each.factors[:axis] + each.factors[axis + 1 :])
        parts.append(scale(each.factors[axis], math.prod(rest)))
    return on_one_axis(add(*parts), axis, a.sides)


@rules.sums.register(NoisyKronecker, Kronecker | Diagonal)
def _add_more_noise(a: NoisyKronecker, b: Operator) -> Operator | None:
    for kept, other in ((a.signal, a.noise), (a.noise, a.signal)):
        merged = rules.sums(other, b)
        if isinstance(merged, Kronecker | Diagonal):
            return add(kept, merged)
    return None


@rules.sums.register(KroneckerSum, KroneckerSum | Diagonal)
def _add_by_axis(a: KroneckerSum, b: KroneckerSum | Diagonal) -> Operator | None:
    if isinstance(b, KroneckerSum):
        matching = a.sides == b.sides
        return KroneckerSum(*map(add, a.factors, b.factors)) if matching else None
    if not b.uniform:
        return None
    first, *others = a.factors
    return KroneckerSum(add(first, Diagonal(b.values, a.sides[0], b.declared)), *others)


@rules.products.register(Kronecker, Kronecker)
def _multiply(a: Kronecker, b: Kronecker) -> Operator | None:
    return (
        Kronecker(*map(multiply, a.factors, b.factors))
        if a.sides == b.heights
        else None
    )


@rules.congruences.register(Kronecker, Operator)
def _transform(transform: Kronecker, cov: Operator) -> Operator | None:
    if isinstance(cov, NoisyKronecker) and cov.sides == transform.sides:
        return add(congruence(transform, cov.signal), congruence(transform, cov.noise))
    matching = _on_sides(cov, transform.sides)
    return matching and Kronecker(*map(congruence, transform.factors, matching.factors))


@rules.variances.register(Kronecker, priority=1)
def _variances(prior: Kronecker, request: VarianceRequest) -> Vector | None:
    """They follow from the eigenbasis of the data's covariance `M`."""
    form, variables = request
    factor, design, noise = form.factor, form.design, form.evidence.noise
    whole = factor.whole if isinstance(factor, SchurFactor) else factor
    if not (prior.square_factors and isinstance(whole, SpectralFactor)):
        return None
    gain, rows = as_term(prior.factors), form.evidence.rows
    if isinstance(design, Kronecker) and design.sides == prior.sides:
        pairs = zip(gain, as_term(design.factors), strict=True)
        gain = tuple(product(K, H.T) for K, H in pairs)
        variances = prior.diagonal() - whole.sandwich(gain, gain)
    elif rows is not None and rows.index is None and noise is not None:
        # `K − K M⁻¹ K = K M⁻¹ N`, which subtracts nothing.
        noise = _on_sides(noise, prior.sides)
        if noise is None:
            return None
        variances = whole.sandwich(gain, as_term(noise.factors))
    else:
        return None
    if isinstance(factor, SchurFactor):
        variances += factor.through_gaps(
            lambda cells: whole.inverse_mixture(cells, gain)
        )
    return variables.take(variances)


@rules.inverse_pairs.register(Inverse)
def _inverse_pairs(cov: Inverse, pairs: tuple) -> Vector | None:
    grid = cov.free_precision()
    if not (isinstance(grid, Kronecker) and grid.square_factors) or grid._stored:
        return None
    inverses = (cov.replace(precision=F, free=None, gain=None) for F in grid.factors)
    return grid.replace(factors=tuple(inverses))._pairs(*pairs)


@rules.solve_traces.register(Kronecker, Kronecker)
def _solve_trace(a: Kronecker, b: Kronecker) -> Scalar | None:
    if _on_sides(b, a.sides) is None or not a.square_factors:
        return None
    return functools.reduce(jnp.multiply, map(rules.solve_traces, a.factors, b.factors))


@rules.solve_traces.register(Separable, Kronecker | Separable, priority=1)
def _spectral_trace(a: Separable, b: Kronecker | Separable) -> Scalar | None:
    terms = b.terms if isinstance(b, Separable) else (b,)
    if _on_sides(terms[0], a.sides) is None:
        return None
    factor = factor_of(a, Need.DEFINITE)
    if not isinstance(factor, SpectralFactor):
        return None
    return total(factor.inverse_trace(as_term(term.factors)) for term in terms)


@rules.solve_traces.register(Operator, Separable)
def _term_by_term(a: Operator, b: Separable) -> Scalar:
    return total(rules.solve_traces(a, term) for term in b.terms)


@rules.divergences.register(Kronecker, Kronecker)
def _divergence(p: Kronecker, q: Kronecker) -> Scalar | None:
    """With `tr(Qⱼ⁻¹Pⱼ) = mⱼ(1 + aⱼ)`, it is `Σ n/mⱼ KLⱼ + n/2 (Π(1 + aⱼ) − 1 − Σaⱼ)`.

    Each term is small when the factors are near each other, so nothing cancels.
    """
    if _on_sides(p, q.sides) is None or not q.square_factors:
        return None
    per_cell, growth = 0.0, 0.0
    for first, second, side in zip(p.factors, q.factors, q.sides, strict=True):
        excess = rules.solve_traces(second, first) / side - 1
        per_cell += rules.divergences(first, second) / side + growth * excess / 2
        growth += excess + growth * excess
    return raised_to(p.shape[0] * jnp.asarray(per_cell), 0)
