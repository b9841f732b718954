"""KL between zero-mean Gaussians, and the traces `tr(A⁻¹ B)` that it needs."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._core import rules
from .._core.algebra import Sum, add, scale
from .._core.dense import Dense
from .._core.dense_factor import CholeskyFactor
from .._core.diagonal import Diagonal
from .._core.factor import Factor, Need, Scalar, frozen
from .._core.general import dense_root, factor_of
from .._core.inverse import Inverse
from .._core.low_rank import LowRankUpdate
from .._core.operator import Operator
from .._core.refusal import PRECISION, about, refuse_large_dense
from .._core.rows import Rows
from .._core.woodbury import WoodburyFactor
from .._numerics import dense, roundoff, sizes
from .._numerics.batching import map_chunks, rarely
from .._numerics.dense import matmul
from .closed_forms import over_diagonal
from .posterior import Posterior


def _definite(operator: Operator) -> Factor:
    return factor_of(operator, Need.DEFINITE)


def _log_gap(excess: Array, ratio: Array) -> Array:
    """`excess − log(ratio)` for `ratio = 1 + excess`, accurate at every size."""
    near = jnp.abs(excess) < roundoff.arithmetic_epsilon(excess.dtype) ** 0.2
    x = jnp.where(near, excess, 0)
    series = x**2 * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5 - x / 6))))
    return jnp.where(near, series, excess - jnp.log(ratio))


@rules.divergences.register(Operator, Operator, priority=-100)
def _by_traces(p: Operator, q: Operator) -> Scalar:
    n = p.shape[0]
    if sizes.is_tiny(n):
        return _between_dense(p, q)
    volume = _definite(q).logdet() - _definite(p).logdet()
    return roundoff.raised_to(0.5 * (rules.solve_traces(q, p) - n + volume), 0)


@rules.divergences.register(Dense, Operator, priority=-5)
@rules.divergences.register(Operator, Dense, priority=-5)
def _between_dense(p: Operator, q: Operator) -> Scalar:
    """With E = Lq⁻¹(Lp − Lq), this is ½‖E‖² + Σ(e − log(1 + e)) over E's diagonal.

    Every term is small when p is near q, so nothing cancels.
    """
    refuse_large_dense(p.shape, p.dtype, "This KL divergence")

    def cholesky(cov: Operator) -> CholeskyFactor:
        factor = _definite(cov) if isinstance(cov, Dense) or cov._stored else None
        return (
            factor
            if isinstance(factor, CholeskyFactor)
            else dense_root(cov, Need.DEFINITE)
        )

    first, second = cholesky(p), cholesky(q)
    lp, lq = first.lower, second.lower
    top, bottom = dense.diagonal(lp), dense.diagonal(lq)
    gaps = _log_gap((top - bottom) / bottom, top / bottom)
    spread = dense.triangular_solve_norm(lq, lp - lq)
    return first.valid * second.valid * (0.5 * spread + jnp.sum(gaps))


@rules.divergences.register(Diagonal, Diagonal, priority=20)
def _between_diagonals(p: Diagonal, q: Diagonal) -> Scalar:
    valid = p.factor(Need.DEFINITE).valid * q.factor(Need.DEFINITE).valid
    first, second = p.diagonal(), q.diagonal()
    return 0.5 * valid * jnp.sum(_log_gap((first - second) / second, first / second))


@rules.divergences.register(Inverse | Posterior, Inverse | Posterior, priority=20)
def _between_precisions(p: Operator, q: Operator) -> Scalar | None:
    first, second = p.inverse(), q.inverse()
    if first is None or second is None:
        return None
    with about(PRECISION):
        return rules.divergences(second, first)


@rules.divergences.register(LowRankUpdate, LowRankUpdate)
def _between_low_ranks(first: LowRankUpdate, second: LowRankUpdate) -> Scalar | None:
    p, q = over_diagonal(first), over_diagonal(second)
    if p is None or q is None or p.rank != q.rank:
        return None
    factor, n = _definite(second), p.shape[0]
    assert isinstance(factor, WoodburyFactor)
    own = jnp.sum(factor.inverse_diagonal() * p.base.diagonal() - 1)
    trace = own + jnp.sum(factor.gram(p.U) * p.core)
    plain = 0.5 * (trace + factor.logdet() - _definite(first).logdet())

    # Near zero the formula above is all rounding, though its gradient is still good.
    fixed, parts = lax.stop_gradient(plain), frozen((p, q, factor))
    rounding = roundoff.arithmetic_epsilon(p.dtype) * (n + jnp.abs(parts[2].logdet()))

    def second_order() -> Scalar:
        estimate = 0.25 * _squared_distance(*parts)
        return jnp.where(jnp.abs(estimate - fixed) <= 16 * rounding, estimate, fixed)

    # That is where fewer than five of its digits are left.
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


@rules.solve_traces.register(Diagonal, Operator, priority=20)
def _weighted_trace(a: Diagonal, b: Operator) -> Scalar:
    return jnp.sum(_definite(a).inverse_diagonal() * b.diagonal())


@rules.solve_traces.register(Operator, Diagonal, priority=20)
def _trace_of_inverse(a: Operator, b: Diagonal) -> Scalar:
    return jnp.sum(_definite(a).inverse_diagonal() * b.values)


@rules.solve_traces.register(Operator, LowRankUpdate, priority=10)
def _with_a_low_rank(a: Operator, b: LowRankUpdate) -> Scalar:
    return rules.solve_traces(a, b.base) + jnp.sum(_definite(a).gram(b.U) * b.core)


@rules.solve_traces.register(Inverse, Inverse, priority=10)
def _of_precisions(a: Inverse, b: Inverse) -> Scalar:
    return rules.solve_traces(b.inverse(), a.inverse())


@rules.solve_traces.register(Operator, Sum, priority=-10)
def _term_by_term(a: Operator, b: Sum) -> Scalar:
    return rules.solve_traces(a, b.left) + rules.solve_traces(a, b.right)


@rules.solve_traces.register(Operator, Operator, priority=-20)
def _as_a_derivative(a: Operator, b: Operator) -> Scalar | None:
    """The slope of `logdet(A + tB)`, where that sum keeps A's structure."""
    if (
        type(a) is not type(b)
        or isinstance(a, Sum | Dense)
        or type(add(a, b)) is not type(a)
    ):
        return None
    zero = jnp.zeros((), a.dtype)
    return jax.grad(lambda t: _definite(add(a, scale(b, t))).logdet())(zero)


@rules.solve_traces.register(Operator, Operator, priority=-100)
def _column_by_column(a: Operator, b: Operator) -> Scalar:
    refuse_large_dense(a.shape, a.dtype, "The KL divergence between these structures")
    factor, n = _definite(a), a.shape[0]

    def chunk(index: Array) -> Array:
        some = Rows(n, index)
        return jnp.diagonal(some.take(factor.solve(b.block(Rows(n), some))))

    return jnp.sum(map_chunks(chunk, jnp.arange(n), n))
