"""The textbook factor of a positive diagonal plus a positive low rank."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._numerics import capacitance, cholesky, dense
from .dense_factor import CholeskyFactor
from .diagonal import Diagonal
from .factor import Columns, Need, Vector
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
        inner = CholeskyFactor.of(matrix, dense.diagonal(matrix), Need.DEFINITE, True)
        valid = inner.valid * unless_cancelled(
            own, jnp.sum(U**2, axis=1), refinable=True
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

    def graded_posterior(self) -> tuple[Core, Core]:
        return self.basis, self.posterior_core()
