"""Each state of a chain, given the data up to its step."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._core.checked import checked
from ..._core.factor import Need
from ..._core.flat import Flat
from ..._core.general import densified
from ..._core.inputs import MatrixLike, VectorLike
from ..._core.operator import Operator
from ..._core.refusal import guard_of, require
from ..._gaussian.evidence import pooled
from ..._gaussian.model import Model, converted, for_each_data_set
from ..._gaussian.noise import NoiseLike
from ..._gaussian.update import verified_evidence
from ..._numerics import dense, roundoff, sizes
from ..._numerics.dense import matmul
from ..._numerics.long_scan import long_scan
from ..._numerics.roundoff import positive_or_one
from . import sweeps
from .combine import by_steps
from .model import by_step
from .operator import StateSpace
from .parts import Blocks

NOT_BY_STEP = (
    "A filter needs readings that each belong to one step. Give `H` as indices, a "
    "`BlockDiag` with a block for each step, or `Kronecker(I, H)` with a lineax "
    "identity, and `noise` as variances or in those blocks."
)


def kalman_filter(
    loc: VectorLike,
    cov: MatrixLike,
    H: MatrixLike | None,
    y: VectorLike,
    noise: NoiseLike | None = None,
    *,
    mask: VectorLike | None = None,
) -> tuple[Float[Array, "*batch T d"], Float[Array, "T d d"]]:
    """The mean and covariance of each state, given the data up to its step.

    `cov` is a `StateSpace`, and the other arguments are those of `observe`. After a
    flat start, a variance is infinite until the data determine its state.

    Examples:
        >>> import schurx as sx
        >>> level = sx.StateSpace([[1]], [[0]], sx.flat([1]), steps=2)
        >>> means, covs = sx.kalman_filter(0, level, None, [1, 3], noise=1)
        >>> means.round(6).ravel().tolist(), covs.round(6).ravel().tolist()
        ([1.0, 2.0], [1.0, 0.5])
    """
    model = converted(loc, cov, H, y, noise, mask)
    chain = model.cov.base if isinstance(model.cov, Flat) else model.cov
    if not isinstance(chain, StateSpace) or chain.given is not None:
        raise TypeError("`cov` needs to be a `StateSpace` that is not yet conditioned.")
    return _kalman_filter(model)


@checked
def _kalman_filter(model: Model) -> tuple[Array, Array]:
    return for_each_data_set(_filtered, model)


def _filtered(model: Model) -> tuple[Array, Array]:
    evidence, valid = verified_evidence(model)
    flat = model.cov if isinstance(model.cov, Flat) else None
    prior = model.cov if flat is None else flat.base
    assert isinstance(prior, StateSpace)
    parts = by_steps(prior, pooled(evidence).evidence, _insisting)
    if parts is None:
        raise ValueError(NOT_BY_STEP)
    chain, readings, data, sound = parts
    factor = chain.factor_of_readings(readings, Need.SEMIDEFINITE)
    smoother, (T, q) = factor.whole, (chain.steps, chain.width)

    def shown(states: Array) -> Array:
        return chain.shown(states).reshape(T, q, -1)

    def run(columns: Array) -> tuple[Array, Array]:
        origin = jnp.zeros((chain.P0.shape[0], columns.shape[1]), chain.dtype)
        means, innovations = sweeps.forward(
            smoother.model, origin, factor.data(columns)
        )
        return shown(means), innovations

    means, innovations = run(data.residual[:, None])
    P = smoother.model.filtered
    valid *= smoother.verify_variances(
        smoother.model.narrowed, smoother.model.predicted
    )
    P = smoother.settled(0.5 * (P + P.mT))
    covs, unknowns = shown(shown(P).mT), []
    if smoother.start is not None:
        own, seen, _ = smoother.start
        unknowns.append((shown(own), seen, 0 * seen, jnp.ones(own.shape[2], own.dtype)))
    if flat is not None:
        read = flat.directions.through(data.design).take(data.mask).values
        explained, seen = run(read)
        own = flat.directions.values.reshape(explained.shape) - explained
        unknowns.append((own, -seen, jnp.abs(factor.data(read)), 0 * read[0]))
    if unknowns:
        paths, seen, terms, prior_root = (
            jnp.concatenate(x, axis=-1) for x in zip(*unknowns, strict=True)
        )
        root = roundoff.safe_sqrt(smoother.model.weights)[..., None]
        rows = root * jnp.concatenate([seen, innovations], axis=2)
        terms = lax.stop_gradient(root * (terms + jnp.abs(seen)))
        triangles = _triangles(rows, terms, prior_root)
        blur = jnp.sqrt(jnp.cumsum(jnp.sum(terms**2, axis=1), axis=0))
        means, covs = jax.vmap(_with_unknowns)(means, covs, paths, triangles, blur)
    if factor.added_jitter() is not None:
        weights = factor.solve(data.residual[:, None])[:, 0]
        valid *= (
            1.0
            if flat
            else data.verify_fit(factor, weights, factor.own(smoother.scale))
        )
    means = (
        valid * sound * smoother.valid * (model.loc.value.reshape(T, q) + means[..., 0])
    )
    return means, guard_of(means) * covs


def _insisting(operator: Operator, steps: int) -> Array | None:
    """`by_step`, or the blocks of a small matrix, refusing if it has other entries."""
    blocks, (m, n) = by_step(operator, steps), operator.shape
    if blocks is not None or not sizes.fits_in_reserve(m, n):
        return blocks
    tiles = densified(operator).reshape(steps, m // steps, steps, n // steps)
    own = jnp.eye(steps, dtype=bool)[:, None, :, None]
    return require(own | (tiles == 0), NOT_BY_STEP) * jnp.sum(own * tiles, axis=2)


def _tolerance(dtype: jnp.dtype) -> float:
    return roundoff.arithmetic_epsilon(dtype) ** (2 / 3)


def _triangles(
    rows: Float[Array, "T p k+1"], terms: Float[Array, "T p k"], prior: Array
) -> Float[Array, "T k k+1"]:
    """The QR factor of the rows so far, by Givens rotations (Gentleman 1973).

    A row of it stays zero until more than round-off speaks of its unknown.
    """
    k = len(prior)

    def rotate(state: tuple, pair: tuple) -> tuple:
        (row, size), (j, top) = state, pair
        a, b = top[j], row[j]
        b = jnp.where((a == 0) & (jnp.abs(b) <= _tolerance(b.dtype) * size[j]), 0, b)
        idle, unit = (a == 0) & (b == 0), lax.stop_gradient(jnp.abs(a) + jnp.abs(b))
        a, b = (x / positive_or_one(unit) for x in (a + idle, b))
        cosine, sine = (x * lax.rsqrt(a * a + b * b) for x in (a, b))
        size = lax.stop_gradient(jnp.abs(cosine) * size + jnp.abs(sine * top[:k]))
        left = jnp.where(jnp.arange(k + 1) > j, cosine * row - sine * top, 0)
        return (left, size), cosine * top + sine * row

    def insert(triangle: Array, row: tuple) -> tuple:
        return lax.scan(rotate, row, (jnp.arange(k), triangle))[1], None

    def step(triangle: Array, now: tuple) -> tuple:
        triangle = lax.scan(insert, triangle, now)[0]
        return triangle, triangle

    start = jnp.pad(jnp.diag(prior), ((0, 0), (0, 1)))
    return long_scan(step, start, (rows, terms), len(rows))


def _with_unknowns(
    mean: Array, cov: Array, paths: Array, triangle: Array, blur: Array
) -> tuple[Array, Blocks]:
    """One step's moments, once the unknowns are fitted to the data so far."""
    upper, misfit = triangle[:, :-1], triangle[:, -1:]
    dead = dense.diagonal(upper) == 0
    unit = jnp.eye(len(dead), dtype=upper.dtype)
    inverse = dense.solve_lower((upper + dead * unit).T, unit, transpose=True)
    null, known = dead * inverse, ~dead * inverse
    flat, spread = matmul(paths, null), matmul(paths, known)
    reach = jnp.linalg.norm(lax.stop_gradient(spread), axis=1, keepdims=True)
    terms = matmul(jnp.abs(paths), jnp.abs(null)) + reach * blur
    flat = jnp.where(jnp.abs(flat) > _tolerance(flat.dtype) * terms, flat, 0)
    # Of the coefficients that fit, a very wide prior leaves the shortest.
    gram = dense.cholesky(dense.add_diagonal(matmul(null.T, null), ~dead))
    flat, null = (dense.solve_lower(gram, x.T) for x in (flat, null))
    spread -= matmul(flat.T, matmul(null, known))
    wide = lax.stop_gradient(matmul(flat.T, flat))
    unit = jnp.sqrt(dense.diagonal(wide))
    finite = jnp.abs(wide) <= _tolerance(wide.dtype) * unit[:, None] * unit
    cov += matmul(spread, spread.T)
    return mean - matmul(spread, misfit), jnp.where(
        finite, cov, jnp.copysign(jnp.inf, wide)
    )
