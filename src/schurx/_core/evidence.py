"""Linear Gaussian evidence, and what an update rule makes of it."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._numerics.roundoff import epsilon, positive_or_one
from .algebra import Picker
from .factor import CONTRADICTION, NOT_DEFINITE, Factor, Scalar, Vector
from .operator import Operator
from .refusal import require
from .selection import Mask, Selection

LOG_2PI = math.log(2 * math.pi)


class Update(NamedTuple):
    """What evidence does to a zero-mean prior. Each part is computed on request."""

    posterior: Callable[[], tuple[Vector, Operator]]
    """The shift of the mean, and the covariance."""
    log_evidence: Callable[[], Scalar]


class Evidence(eqx.Module):
    """`residual = design x + ε` for a zero-mean x, with `ε ~ N(0, noise)`.

    The noise is None for exact data. The residual is zero where it is masked out.
    `size` is how large the numbers were whose difference it is. `exact_rows` lists
    the rows whose noise is known, before tracing, to be zero.
    """

    design: Operator
    residual: Float[Array, " m"]
    size: Float[Array, " m"]
    noise: Operator | None
    mask: Mask | None = None
    exact_rows: Int[Array, " e"] | None = None

    def replace(self, **changes: object) -> "Evidence":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def after(self, shift: Vector) -> "Evidence":
        """The same evidence for a prior whose mean has moved by `shift`."""
        explained = self.seen * self.design.matmul(shift[:, None])[:, 0]
        residual, size = self.residual - explained, self.size + jnp.abs(explained)
        return self.replace(residual=residual, size=size)

    @property
    def selection(self) -> Selection | None:
        """The variables observed, if the design only picks them."""
        picks = isinstance(self.design, Picker) and not self.design.transposed
        return self.design.selection if picks else None  # type: ignore[attr-defined]

    @property
    def seen(self) -> Bool[Array, " m"]:
        return (
            jnp.ones(len(self.residual), bool) if self.mask is None else self.mask.keep
        )

    @property
    def count(self) -> Scalar:
        return jnp.sum(self.seen, dtype=self.residual.dtype)

    def log_density(self, factor: Factor) -> Scalar:
        """The density of the residual, given the factor of its masked covariance."""
        distance = factor.inv_quad(self.residual[:, None])[0]
        return -0.5 * (distance + factor.logdet() + self.count * LOG_2PI)


class Pooled(NamedTuple):
    """Independent readings of single variables, merged to at most one a variable."""

    evidence: Evidence
    """An identity design and a mask. Its noise is left to `variance`."""
    variance: Vector
    log_remainder: Callable[[], Scalar | float]
    """The log density of the readings about their merged values."""


def pool(evidence: Evidence, variance: Float[Array, " m"]) -> Pooled:
    """Merge repeated readings into their precision-weighted means."""
    picked, seen = evidence.selection, evidence.seen
    assert picked is not None
    whole = Picker(Selection(None, picked.size), evidence.design.dtype)
    variance = jnp.where(seen, variance, 0)
    if picked.index is None:
        return Pooled(evidence.replace(noise=None), variance, lambda: 0.0)
    present = picked.spread(seen.astype(jnp.int32)) > 0
    gaps = 0 if evidence.mask is None else evidence.mask.most_gaps
    known = picked.unique and gaps is not None
    mask = Mask(present, picked.size - len(picked) + (gaps or 0) if known else None)
    if picked.unique:
        residual, size = picked.spread(evidence.residual), picked.spread(evidence.size)
        merged = Evidence(whole, residual, size, None, mask)
        return Pooled(merged, picked.spread(variance), lambda: 0.0)

    # Weights are relative to the best reading of each variable, which may be exact.
    best = jnp.full(picked.size, jnp.inf, variance.dtype)
    best = best.at[picked.index].min(jnp.where(seen, variance, jnp.inf))
    best = jnp.where(present, best, 0)
    exact, noisy = seen & (variance == 0), variance > 0
    weight = jnp.where(noisy, picked.take(best) / positive_or_one(variance), exact)
    total = positive_or_one(picked.spread(weight))
    value = picked.spread(weight * evidence.residual) / total
    size = picked.spread(weight * evidence.size) / total
    miss = evidence.residual - picked.take(value)
    agree = jnp.abs(miss) <= 64 * epsilon(miss.dtype) * picked.take(size)
    value *= require(agree | ~exact, CONTRADICTION)

    def log_remainder() -> Scalar:
        valid = require(picked.spread(exact.astype(jnp.int32)) <= 1, NOT_DEFINITE)
        safe = positive_or_one(variance)
        readings = jnp.where(noisy, miss**2 / safe + jnp.log(safe) + LOG_2PI, 0)
        merged = jnp.where(best > 0, jnp.log(positive_or_one(best)) + LOG_2PI, 0)
        return -0.5 * valid * (readings.sum() - merged.sum() + jnp.log(total).sum())

    return Pooled(Evidence(whole, value, size, None, mask), best / total, log_remainder)
