"""`tr(A⁻¹ B)` and the KL divergence for pairs with no rule of their own."""

import jax
import jax.numpy as jnp

from .._core import rules
from .._core.algebra import Sum, add, scale
from .._core.factor import Need, Scalar
from .._core.operator import Operator
from .._core.refusal import refuse_large_dense
from .._core.selection import Selection
from .._numerics.batching import map_chunks
from .._numerics.dense import SMALL
from .._structures.dense import dense_divergence


@rules.solve_traces.register(Operator, Sum, priority=-10)
def _term_by_term(a: Operator, b: Sum) -> Scalar:
    return rules.solve_traces(a, b.left) + rules.solve_traces(a, b.right)


@rules.solve_traces.register(Operator, Operator, priority=-20)
def _as_a_derivative(a: Operator, b: Operator) -> Scalar | None:
    """The slope of `logdet(A + tB)`, where that sum keeps A's structure."""
    if type(a) is not type(b) or isinstance(a, Sum) or type(add(a, b)) is not type(a):
        return None
    zero = jnp.zeros((), a.dtype)
    return jax.grad(lambda t: add(a, scale(b, t)).factor(Need.DEFINITE).logdet())(zero)


@rules.solve_traces.register(Operator, Operator, priority=-100)
def _column_by_column(a: Operator, b: Operator) -> Scalar:
    refuse_large_dense(a.shape, a.dtype, "The KL divergence between these structures")
    factor, n = a.factor(Need.DEFINITE), a.shape[0]

    def chunk(index: jax.Array) -> jax.Array:
        some = Selection(index, n)
        return jnp.diagonal(some.take(factor.solve(b.block(Selection(None, n), some))))

    return jnp.sum(map_chunks(chunk, jnp.arange(n), n))


@rules.divergences.register(Operator, Operator, priority=-100)
def _by_traces(p: Operator, q: Operator) -> Scalar:
    n = p.shape[0]
    if n <= 4 * SMALL:
        return dense_divergence(p, q)
    volume = q.factor(Need.DEFINITE).logdet() - p.factor(Need.DEFINITE).logdet()
    value = 0.5 * (rules.solve_traces(q, p) - n + volume)
    return value - jax.lax.stop_gradient(jnp.minimum(value, 0))
