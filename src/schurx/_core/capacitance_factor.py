"""The textbook factor of a positive diagonal plus a positive low rank."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._numerics import capacitance, cholesky, dense, roundoff
from .dense_factor import CholeskyFactor
from .diagonal import Diagonal
from .factor import Columns, Need, Scalar, Vector
from .refusal import unless_cancelled
from .woodbury import Core, WoodburyFactor


class CapacitanceFactor(WoodburyFactor):
    """For a hasty attempt. Its basis makes the core the identity."""

    frozen: Core
    """The Cholesky factor of the capacitance."""

    @classmethod
    def over_positive(
        cls, base: Diagonal, U: Columns, d: Vector | Core
    ) -> "CapacitanceFactor":
        if d.ndim == 1:
            basis, U = jnp.diag(jnp.sqrt(d)), U * jnp.sqrt(d)
        else:
            basis = CholeskyFactor.of(d, dense.diagonal(d), Need.DEFINITE, True).lower
            U = dense.matmul(U, basis)
        rest, own = base.factor(Need.DEFINITE), base.diagonal()
        matrix = capacitance.matrix(own, U)
        size = dense.diagonal(matrix)
        signal = lax.stop_gradient(jnp.sum(capacitance.whitened(own, U) ** 2, axis=1))
        strongest = jnp.max(signal)
        inner = CholeskyFactor.of(
            matrix, size * _loss(strongest, size), Need.DEFINITE, True
        )
        valid = inner.valid * unless_cancelled(
            jnp.ones_like(strongest), strongest, refinable=True
        )
        # Second derivatives through the root of a negligible weight would cancel.
        valid *= unless_cancelled(
            size - 1, roundoff.is_differentiated(d), refinable=True
        )
        return cls(
            jitter=jnp.zeros_like(own),
            valid=valid,
            base=base,
            rest=rest,
            U=U,
            core=jnp.eye(len(matrix), dtype=U.dtype),
            basis=basis,
            shrink=cholesky.inverse(matrix, inner.frozen),
            log_determinant=capacitance.logdet(own, U, inner.frozen),
            pivots=None,
            frozen=inner.frozen,
        )

    def inv_quad(self, rhs: Columns) -> Float[Array, " k"]:
        return capacitance.inv_quad(self.base.diagonal(), self.U, self.frozen, rhs)

    def split(self, rhs: Columns) -> tuple[Columns, Columns]:
        x, c = capacitance.split(self.base.diagonal(), self.U, self.frozen, rhs)
        return x, dense.matmul(self.basis, c)

    def graded_posterior(self) -> tuple[Core, Core]:
        return self.basis, self.posterior_core()


def _loss(strongest: Scalar, size: Vector) -> Scalar:
    """How much the capacitance's rounding is magnified in a row that it rests on.

    That is at most the row's ratio of signal to noise, and nil if no row counts much.
    """
    leverage = strongest / jnp.min(lax.stop_gradient(size))
    least = roundoff.margin(size.dtype, len(size))
    return jnp.clip(2 * leverage / least, 1, 1 + strongest)
