"""What a sparse Cholesky factor gives, with derivatives that reuse it.

`frozen` is `eliminate(plan, values)` with no derivative of its own.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ...._numerics import roundoff
from . import sweeps
from .plan import Plan
from .sweeps import Panels

Values = Float[Array, " nnz"]


@jax.custom_jvp
def live(plan: Plan, values: Values, frozen: Panels) -> Panels:
    """`frozen` as a function of `values`. Only a derivative factorises again."""
    return frozen


@live.defjvp
def _live_jvp(primals: tuple, tangents: tuple) -> tuple[Panels, Panels]:
    plan, values, _ = primals
    return jax.jvp(lambda v: sweeps.eliminate(plan, v), (values,), (tangents[1],))


@jax.custom_jvp
def logdet(plan: Plan, values: Values, frozen: Panels) -> Float[Array, ""]:
    """The log-determinant. Its gradient is the inverse on the matrix's pattern."""
    return 2 * jnp.sum(jnp.log(sweeps.pivots(plan, frozen)))


@logdet.defjvp
def _logdet_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    _, inverse = sweeps.invert_selected(primals[0], live(*primals))
    return logdet(*primals), jnp.sum(inverse * tangents[1])


@jax.jit
def is_definite(
    plan: Plan,
    diagonal: Float[Array, " n"],
    frozen: Panels,
    least: float = 0.0,
    share: Array | float = 1.0,
) -> Bool[Array, ""]:
    """Whether the matrix stays definite when each diagonal entry loses its round-off.

    Small pivots do not tell: the last pivot of a singular Laplacian holds the rounding
    errors of its whole component. So scale the matrix to a unit diagonal, let T hold
    `share` of one rounding for each term of a row, or of `least`, and test that `A⁻¹ T`
    shrinks two probes. With no positive entry off the diagonal `A⁻¹` has no negative
    one, and then the first probe, all ones, proves it. The second has mixed signs.
    """
    dtype = diagonal.dtype
    rounding = roundoff.epsilon(dtype) * (plan.degree + 2).astype(dtype)[:, None]
    rounding = jnp.maximum(rounding, least) * jnp.reshape(share, (-1, 1))
    signed = roundoff.probe(len(diagonal), dtype)
    force = rounding * jnp.concatenate([jnp.ones_like(signed), signed], axis=1)
    unit = jnp.sqrt(lax.stop_gradient(diagonal))[:, None]
    response = unit * sweeps.substitute(plan, frozen, unit * force)
    stiff = jnp.sum(rounding * response**2, 0) <= jnp.sum(force * response, 0)
    pivots = sweeps.pivots(plan, frozen)[:, None] / unit
    return jnp.all(stiff) & jnp.all((jnp.abs(response) < 1) & (pivots**2 > rounding))
