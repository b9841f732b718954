"""A `KroneckerSum` with a few pins, which may be all that anchors it."""

import jax
import jax.numpy as jnp

from ..._core.factor import NOT_DEFINITE, Columns, Factor, Need, Scalar, Vector
from ..._core.refusal import require
from ..._numerics import kronecker
from ..._numerics.dense import matmul
from ..._numerics.roundoff import epsilon
from ..gaps import SchurFactor
from ..gaps.factors import WHOLE_SINGULAR
from ..gaps.operator import Gapped
from ..low_rank import LowRankUpdate
from .spectral import SpectralFactor, as_term


class PinnedLattice(Gapped):
    """A Laplacian has one zero eigenvalue, so the whole grid has no inverse to use.

    The lowest mode is stiffened to the level of the next, the pins are eliminated, and
    the Sherman-Morrison formula takes the stiffening out again.
    """

    def factor(self, need: Need) -> Factor:
        if need is Need.SEMIDEFINITE:
            return super().factor(need)
        factors = self.parent.children()
        arrays, one = as_term(factors), jnp.ones((), self.dtype)
        axes = range(len(arrays))
        terms = tuple(tuple(arrays[j] if j == k else one for j in axes) for k in axes)
        basis = kronecker.diagonalise(terms, [factor.shape[0] for factor in factors])
        spectrum = basis.spectrum.ravel()
        lift = jnp.min(spectrum[1:]) - spectrum[0]
        lowest = [jax.nn.one_hot(0, side, dtype=self.dtype) for side in basis.grid]
        mode = [
            V[:, 0] if V.ndim else e for V, e in zip(basis.vectors, lowest, strict=True)
        ]
        first, *others = (jnp.outer(u, u) for u in mode)
        whole = SpectralFactor.of(
            (*terms, (lift * first, *others)),
            basis._replace(values=(*basis.values, (lift * lowest[0], *lowest[1:]))),
            self.parent.verify_symmetric(),
            WHOLE_SINGULAR,
        )
        free = (self.mask.keep * kronecker.outer(mode).ravel())[:, None]
        stiff = SchurFactor.of(LowRankUpdate(self, free, lift), self.mask, whole)
        response = stiff.solve(free)
        slack = 1 - lift * jnp.sum(free * response)
        # The next eigenvalue is known only to a rounding of the largest.
        rounding = 16 * epsilon(self.dtype) * jnp.max(spectrum)
        slack *= require(slack * jnp.min(spectrum[1:]) > rounding, NOT_DEFINITE)
        return _Softened(stiff, response, lift / slack, jnp.log(slack))


class _Softened(Factor):
    """The inverse is that of `stiff` plus `gain · response responseᵀ`."""

    stiff: Factor
    response: Columns
    gain: Scalar
    log_slack: Scalar

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.stiff.diagonal_like

    def solve(self, rhs: Columns) -> Columns:
        extra = self.gain * self.response * matmul(self.response.T, rhs)
        return self.stiff.solve(rhs) + extra

    def logdet(self) -> Scalar:
        return self.stiff.logdet() + self.log_slack

    def inverse_diagonal(self) -> Vector:
        return self.stiff.inverse_diagonal() + self.gain * self.response[:, 0] ** 2
