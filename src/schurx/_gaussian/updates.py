"""Noisy, exact and missing observations of a Gaussian."""

import jax.numpy as jnp
import numpy as np

from .._core import rules
from .._core.algebra import Picker, guarded
from .._core.evidence import Evidence
from .._core.factor import Scalar, Vector
from .._core.inputs import (
    MatrixLike,
    VectorLike,
    as_array,
    as_gaussian,
    as_mask,
    as_operator,
    as_selection,
    common_dtype,
    is_operator,
    real_array,
)
from .._core.operator import Operator
from .._core.refusal import checked, is_traced, require, require_finite
from .._core.restriction import Masked, masked
from .._core.selection import Mask, Selection
from .._numerics.cholesky import is_semidefinite
from .._structures.dense import Dense
from .._structures.diagonal import Diagonal
from .._structures.inverse import Inverse
from .._structures.posterior import Posterior
from .transform import NoiseLike, as_noise, verified_noise


def observe(
    loc: VectorLike,
    cov: MatrixLike,
    H: MatrixLike | None,
    y: VectorLike,
    noise: NoiseLike | None = None,
    *,
    mask: VectorLike | None = None,
) -> tuple[Vector, Operator]:
    """The posterior mean and covariance of all of x, given `y = H x + ε`.

    It works on the cheaper side: O(m³) and m products with `cov`, or O(mn²) when the
    m rows far outnumber the n variables. `inv(Q)` gives `inv(Q + Hᵀ R⁻¹ H)`.

    Args:
        loc: The prior mean, `(n,)`.
        cov: The prior covariance, n × n.
        H: An m × n matrix, m indices (repeats allowed), or None for the identity.
        y: The data, `(m,)`.
        noise: A variance, m variances or a covariance. None makes the data exact.
        mask: True where `y` was seen. The other entries may hold NaN.

    Examples:
        >>> import schurx as sx
        >>> mean, cov = sx.observe([0], [[1]], [0, 0], [1, 2], noise=1)
        >>> print(mean, sx.variance(cov))
        [1.] [0.33333333]
    """
    return _observe(*_model(loc, cov, H, y, noise, mask))


def log_evidence(
    loc: VectorLike,
    cov: MatrixLike,
    H: MatrixLike | None,
    y: VectorLike,
    noise: NoiseLike | None = None,
    *,
    mask: VectorLike | None = None,
) -> Scalar:
    """`log N(y | H loc, H cov Hᵀ + noise)`, with the arguments and cost of `observe`.

    Examples:
        >>> import schurx as sx
        >>> round(float(sx.log_evidence([0], [[1]], None, [1], noise=1)), 4)
        -1.5155
    """
    return _log_evidence(*_model(loc, cov, H, y, noise, mask))


def impute(
    loc: VectorLike, cov: MatrixLike, values: VectorLike, mask: VectorLike | None = None
) -> tuple[Vector, Operator]:
    """Fill the gaps in `values`. Entries that were seen are kept, with variance 0.

    The result has the full size, so each row of a `vmap` may have its own gaps.

    Args:
        loc: The mean, `(n,)`.
        cov: The covariance, n × n.
        values: The data, `(n,)`. Without a mask, NaN marks a gap.
        mask: True where `values` was seen.

    Examples:
        >>> import schurx as sx
        >>> mean, cov = sx.impute([0, 0], [[2, 1], [1, 2]], [1, float("nan")])
        >>> mean.round(6).tolist(), sx.variance(cov).round(6).tolist()
        ([1.0, 0.5], [0.0, 1.5])
    """
    if mask is None:
        array = real_array(values, "values")
        mask = ~(jnp.isnan(array) if is_traced(array) else np.isnan(array))
    return _observe(*_model(loc, cov, None, values, None, mask, "values"))


def _model(
    loc: VectorLike,
    cov: MatrixLike,
    H: MatrixLike | None,
    y: VectorLike,
    noise: NoiseLike | None,
    mask: VectorLike | None,
    name: str = "y",
) -> tuple[Vector, Operator, Evidence, Scalar | float, str]:
    """Checked arguments. The evidence holds the raw data, not yet a residual."""
    dtype = common_dtype(loc, cov, H, y, noise)
    loc, cov = as_gaussian(loc, cov, dtype)
    n = len(loc)
    valid: Scalar | float = 1.0
    if H is None:
        design: Operator = Picker(Selection(None, n), dtype)
    elif not is_operator(H) and real_array(H, "H").ndim == 1:
        selection, valid = as_selection(H, "H", n, repeats=True)
        design = Picker(selection, dtype)
    else:
        design = as_operator(H, "H", dtype, (None, n))
    m = design.shape[0]
    data = as_array(y, name, dtype, (m,))
    spread = None if noise is None else as_noise(noise, dtype, m)
    zeros = _concrete_zeros(noise, spread)
    if spread is not None and len(zeros) == m:
        spread = None
    exact_rows = jnp.asarray(zeros) if spread is not None and len(zeros) else None
    evidence = Evidence(
        design, data, data, spread, as_mask(mask, "mask", m), exact_rows
    )
    return loc, cov, evidence, valid, name


def _concrete_zeros(noise: NoiseLike | None, spread: Operator | None) -> np.ndarray:
    """The rows whose noise variance is known, before tracing, to be zero."""
    if not isinstance(spread, Diagonal) or is_traced(noise):
        return np.zeros(0, int)
    variances = spread.values if is_operator(noise) else real_array(noise, "noise")
    if is_traced(variances):
        return np.zeros(0, int)
    return np.flatnonzero(np.broadcast_to(np.asarray(variances) == 0, spread.size))


def _centered(loc: Vector, raw: Evidence, name: str) -> tuple[Evidence, Scalar]:
    """The evidence about `x − loc`, with nothing left in its masked rows."""
    design, noise, seen = raw.design, raw.noise, raw.seen
    if raw.mask is not None and isinstance(design, Dense):
        design = Dense(jnp.where(seen[:, None], design.matrix, 0))
    if noise is not None:
        uniform = isinstance(noise, Diagonal) and noise.uniform
        stored = isinstance(noise, Dense | Diagonal) and not uniform
        noise = verified_noise(masked(noise, raw.mask) if stored else noise)
    data = jnp.where(seen, raw.residual, 0)
    expected = jnp.where(seen, design.matmul(loc[:, None])[:, 0], 0)
    valid = require_finite(data, name, "Leave gaps out with `mask`.")
    valid *= require_finite(loc, "loc") * require_finite(expected, "H")
    size = jnp.abs(data) + jnp.abs(expected)
    return raw.replace(
        design=design, residual=data - expected, size=size, noise=noise
    ), valid


def _verify_precision(precision: Operator) -> Scalar | float:
    """Added evidence can hide an indefinite precision. Look, where that is cheap."""
    if isinstance(precision, Dense):
        sound = is_semidefinite(precision.matrix, precision.magnitude())
    elif isinstance(precision, Diagonal):
        sound = precision.values >= 0
    else:
        return 1.0
    return require(sound, "The precision is not positive semidefinite.")


@checked
def _observe(
    loc: Vector, cov: Operator, raw: Evidence, valid: Scalar | float, name: str
) -> tuple[Vector, Operator]:
    evidence, finite = _centered(loc, raw, name)
    if isinstance(cov, Inverse):
        valid *= _verify_precision(cov.precision)
    shift, cov = rules.updates(cov, evidence).posterior()
    mean, picked = loc + shift, raw.selection
    if raw.noise is None and picked is not None:
        # What was seen exactly comes back exactly, not just to round-off.
        counts = picked.spread(raw.seen.astype(mean.dtype))
        total = picked.spread(jnp.where(raw.seen, raw.residual, 0))
        mean = jnp.where(counts > 0, total / jnp.maximum(counts, 1) + 0 * shift, mean)
        if isinstance(cov, Posterior):
            cov = Masked(cov, Mask(counts == 0), 0.0)
    return valid * finite * mean, guarded(cov, valid * finite)


@checked
def _log_evidence(
    loc: Vector, cov: Operator, raw: Evidence, valid: Scalar | float, name: str
) -> Scalar:
    evidence, finite = _centered(loc, raw, name)
    return valid * finite * rules.updates(cov, evidence).log_evidence()
