"""Solves, log-determinants and roots by iteration, each with its derivative."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._core.factor import Columns, Vector, implicit_solve
from ..._core.operator import Operator
from ..._numerics import effort
from ..._numerics.batching import CHUNK_ENTRIES, map_chunks
from ..._numerics.cg import Matmul, conjugate_gradients
from ..._numerics.lanczos import (
    ROOT_SHIFTS,
    ROOT_WEIGHTS,
    log_quadratic_forms,
    root_product,
)
from .preconditioner import Whitener


class Stopping(NamedTuple):
    rtol: float
    stalled_rtol: float
    """What a solve may settle for when round-off stops it short of `rtol`."""
    draw_rtol: float
    """The error allowed in the covariance of draws, which falls only as 1 / steps²."""
    max_steps: int

    @classmethod
    def of(cls, dtype: np.dtype, rtol: float | None, max_steps: int) -> "Stopping":
        if rtol is not None:
            return cls(rtol, rtol, rtol, max_steps)
        if effort.input_dtype(dtype) == np.float64:
            return cls(1e-10, 1e-6, 1e-5, max_steps)
        if effort.is_provisional(dtype):
            return cls(1e-5, 1e-4, 1e-4, max_steps)
        # A function that computes in float32 can stop a float64 iteration early too.
        return cls(1e-7 if effort.is_careful() else 1e-5, 5e-3, 1e-4, max_steps)


def _iterate(
    product: Matmul, precondition: Matmul | None, rhs: Columns, stop: Stopping
) -> Columns:
    def iterate(b: Columns) -> Columns:
        x, converged = conjugate_gradients(
            product,
            b,
            precondition=precondition,
            rtol=stop.rtol,
            stalled_rtol=stop.stalled_rtol,
            max_steps=stop.max_steps,
        )
        return jnp.where(converged, x, jnp.nan)

    return implicit_solve(product, iterate, rhs)


def solve(
    matrix: Operator, whitener: Whitener, rhs: Columns, stop: Stopping
) -> Columns:
    """`A⁻¹ rhs`, with NaN in the columns that did not converge."""
    # In raw units the largest variables would decide when the others have converged.
    units = whitener.units[:, None]
    solution = _iterate(
        lambda x: matrix.matmul(x / units) / units,
        lambda r: whitener.precondition(r * units) * units,
        rhs / units,
        stop,
    )
    return solution / units


def by_columns(
    function: Callable[[Columns], Columns], x: Columns, copies: int
) -> Array:
    """Apply a function that holds `copies` arrays like `x` to a few columns at a time.

    There are 16 at least, since a product with fewer costs hardly less.
    """
    height = min(copies * len(x), CHUNK_ENTRIES // 16)
    if height * x.shape[1] <= CHUNK_ENTRIES:
        return function(x)
    return map_chunks(lambda i: function(x[:, i]).T, jnp.arange(x.shape[1]), height).T


def _whitened(matrix: Operator, whitener: Whitener) -> Matmul:
    return lambda x: whitener.whiten(matrix.matmul(whitener.whiten_transposed(x)))


def _tangent_product(matrix: Operator, tangent: Operator, x: Columns) -> Columns:
    """`dA x`, from only the parts of A that move."""
    return eqx.filter_jvp(lambda A: A.matmul(x), (matrix,), (tangent,))[1]


@eqx.filter_custom_jvp
def logdet_samples(
    matrix: Operator, whitener: Whitener, signs: Columns, *, stop: Stopping
) -> Float[Array, " k"]:
    """An unbiased estimate of `log det A` from each column of random signs."""
    forms, converged = log_quadratic_forms(
        _whitened(matrix, whitener),
        signs,
        round_off=whitener.round_off,
        tolerance=stop.rtol,
        max_steps=stop.max_steps,
    )
    return whitener.logdet() + jnp.where(converged, forms, jnp.nan)


@logdet_samples.def_jvp
def _logdet_jvp(
    primals: Any, tangents: Any, *, stop: Stopping
) -> tuple[Vector, Vector]:
    # Estimates tr(A⁻¹ dA). The solve has a derivative too, so higher orders are right.
    matrix, whitener, signs = primals
    values = logdet_samples(*primals, stop=stop)
    left = solve(matrix, whitener, whitener.colour(signs), stop)
    right = _tangent_product(matrix, tangents[0], whitener.whiten_transposed(signs))
    # The product with zero gives the slope of a failed estimate its NaN.
    return values, jnp.sum((left + 0 * values) * right, axis=0)


@eqx.filter_custom_jvp
def coloured(
    matrix: Operator, whitener: Whitener, white: Columns, *, stop: Stopping
) -> Columns:
    """`C⁻¹ (C A Cᵀ)^(1/2) white`, which has covariance A whatever the whitener C."""

    def root(z: Columns) -> Columns:
        x, converged = root_product(
            _whitened(matrix, whitener),
            z,
            tolerance=stop.draw_rtol,
            max_steps=stop.max_steps,
        )
        return jnp.where(converged, x, jnp.nan)

    return whitener.colour(by_columns(root, white, len(ROOT_SHIFTS)))


@coloured.def_jvp
def _coloured_jvp(
    primals: Any, tangents: Any, *, stop: Stopping
) -> tuple[Columns, Columns]:
    # d B^(1/2) = Σ w t (B + t)⁻¹ dB (B + t)⁻¹, over the nodes that give the root.
    matrix, whitener, white = primals
    product, nodes = _whitened(matrix, whitener), len(ROOT_SHIFTS)
    loose = stop._replace(
        rtol=stop.draw_rtol, stalled_rtol=max(stop.draw_rtol, stop.stalled_rtol)
    )

    def resolvent(rhs: Columns) -> Columns:
        shifts = jnp.tile(jnp.asarray(ROOT_SHIFTS, rhs.dtype), rhs.shape[1] // nodes)
        return _iterate(lambda x: product(x) + shifts * x, None, rhs, loose)

    def summed(terms: Columns, weights: np.ndarray) -> Columns:
        by_node = terms.reshape(len(terms), -1, nodes)
        return jnp.sum(by_node * jnp.asarray(weights, terms.dtype), axis=-1)

    def through_the_matrix(z: Columns) -> Columns:
        inner = whitener.whiten_transposed(resolvent(jnp.repeat(z, nodes, axis=1)))
        outer = resolvent(whitener.whiten(_tangent_product(matrix, tangents[0], inner)))
        return summed(outer, ROOT_WEIGHTS * ROOT_SHIFTS)

    def through_the_noise(dz: Columns) -> Columns:
        return product(summed(resolvent(jnp.repeat(dz, nodes, axis=1)), ROOT_WEIGHTS))

    change = jnp.zeros_like(white)
    if jax.tree.leaves(tangents[0]):
        change += by_columns(through_the_matrix, white, nodes)
    if tangents[2] is not None:
        change += by_columns(through_the_noise, tangents[2], nodes)
    return coloured(*primals, stop=stop), whitener.colour(change)
