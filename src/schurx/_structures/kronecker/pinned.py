"""A `KroneckerSum` with a few pins, which may be all that anchors it."""

import jax
import jax.numpy as jnp

from ..._core.factor import Factor, Need, spoiled, without_jitter
from ..._core.general import verified
from ..._core.low_rank import LowRankUpdate
from ..._core.refusal import SINGULAR, require
from ..._core.restriction import Masked
from ..._core.woodbury import WoodburyFactor
from ..._numerics.roundoff import epsilon
from ..grid import SchurFactor
from ..grid.operator import factor_with_gaps
from . import eigenbasis
from .inverse import identity
from .spectral import SpectralFactor, as_term


def factor_with_pins(part: Masked, need: Need) -> Factor:
    """A Laplacian has one zero eigenvalue, so the whole grid has no inverse to use.

    The lowest mode is stiffened to the level of the next, the pins are eliminated,
    and a correction of rank one takes the stiffening out again. That is exact. Any
    other zero eigenvalues get jitter, as on every grid.
    """
    if need.allows_jitter:
        return factor_with_gaps(part, need)
    factors = part.parent.children()
    arrays, one = as_term(factors), jnp.ones((), part.dtype)
    axes = range(len(arrays))
    terms = tuple(tuple(arrays[j] if j == k else one for j in axes) for k in axes)
    metric = identity(terms[0])
    basis = eigenbasis.diagonalise((*terms, metric), [F.shape[0] for F in factors])
    spectrum = basis._replace(values=basis.values[:-1]).spectrum.ravel()
    # The next eigenvalue is known only to a rounding of the largest.
    rounding = 16 * epsilon(part.dtype) * jnp.max(spectrum)
    clear = spectrum[1:] > rounding
    lift = jnp.min(jnp.where(clear, spectrum[1:], jnp.max(spectrum)))
    lowest = [jax.nn.one_hot(0, side, dtype=part.dtype) for side in basis.grid]
    mode = [
        V[:, 0] if V.ndim else e for V, e in zip(basis.vectors, lowest, strict=True)
    ]
    first, *others = (jnp.outer(u, u) for u in mode)
    *values, unit = basis.values
    whole = SpectralFactor.of(
        (*terms, (lift * first, *others)),
        basis._replace(values=(*values, (lift * lowest[0], *lowest[1:]), unit)),
        metric,
        verified(part.parent, Need.SYMMETRIC),
        Need.CORRECTABLE,
    )
    free = (part.keep * eigenbasis.outer(mode).ravel())[:, None]
    stiffened = LowRankUpdate(part, free, lift)
    stiff = without_jitter(SchurFactor.of(stiffened, part.mask, whole, need))
    factor = WoodburyFactor.over(stiffened, stiff, None, free, -lift[None, None], need)
    slack = jnp.exp(factor.log_determinant)
    return spoiled(factor, require(slack * lift > rounding, SINGULAR))
