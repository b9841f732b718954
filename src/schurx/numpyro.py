"""A NumPyro distribution for any covariance. It needs the `numpyro` extra."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import Distribution, constraints
from numpyro.distributions import MultivariateNormal as DenseNormal
from numpyro.distributions.kl import kl_divergence
from numpyro.distributions.transforms import Transform, biject_to
from numpyro.distributions.util import validate_sample

from ._core.inputs import (
    MatrixLike,
    VectorLike,
    as_array,
    as_covariance,
    common_dtype,
    expect_shape,
    is_operator,
)
from ._core.operator import Operator
from ._gaussian import densities
from ._gaussian.constrained import Constrained
from ._gaussian.evidence import LOG_2PI
from ._numerics.roundoff import leeway
from ._structures.sparse.components import Components
from ._structures.sparse.zero_sum import Intrinsic

__all__ = ["MultivariateNormal"]


class MultivariateNormal(Distribution):
    """N(loc, cov) for NUTS, SVI, plates and `Predictive`.

    Bad values give NaN and never raise, so a sampler rejects the step and goes on.
    With an `intrinsic` covariance, inference keeps to its subspace.

    Args:
        loc: A scalar or `(*batch, n)`. A batch of means shares one factorisation.
        cov: Any n × n covariance, or an array `(*batch, n, n)`.

    Examples:
        >>> import jax.numpy as jnp, schurx as sx
        >>> from schurx.numpyro import MultivariateNormal
        >>> normal = MultivariateNormal(0.0, sx.inv(jnp.eye(2)))
        >>> round(float(normal.log_prob(jnp.zeros(2))), 4)
        -1.8379
    """

    arg_constraints: dict = {}
    reparametrized_params = ["loc", "cov"]
    pytree_data_fields = ("loc", "cov")

    def __init__(
        self, loc: VectorLike, cov: MatrixLike, *, validate_args: bool | None = None
    ):
        dtype = common_dtype(loc, cov)
        self.cov: Operator | Array
        if is_operator(cov):
            self.cov = as_covariance(cov, "cov", dtype)
        else:
            self.cov = as_array(cov, "cov", dtype)
            expect_shape(
                self.cov.shape[-2:], self.cov.shape[-1:] * 2 or (None,) * 2, "cov"
            )
        n, loc = self.cov.shape[-1], as_array(loc, "loc", dtype)
        self.loc = jnp.full(n, loc) if loc.ndim == 0 else loc
        expect_shape(self.loc.shape, (*self.loc.shape[:-1], n), "loc")
        batch = jnp.broadcast_shapes(self.loc.shape[:-1], self.cov.shape[:-2])
        super().__init__(batch, (n,), validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> constraints.Constraint:
        if isinstance(self.cov, Intrinsic):
            return _Subspace(self.loc, self.cov.components)
        if isinstance(self.cov, Constrained):
            return _Subspace(self.loc, self.cov.basis)
        return constraints.real_vector

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.loc + _draws(key, self.cov, (*sample_shape, *self.batch_shape))

    @validate_sample
    def log_prob(self, value: Float[Array, "*batch n"]) -> Float[Array, "*batch"]:
        return _log_prob(self.cov, as_array(value, "value", self.loc.dtype) - self.loc)

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self.loc, self.shape())

    @property
    def variance(self) -> Array:
        return jnp.broadcast_to(
            _each(densities.variance, self.cov, "(n)"), self.shape()
        )

    def entropy(self) -> Array:
        return jnp.broadcast_to(
            _each(densities.entropy, self.cov, "()"), self.batch_shape
        )


class _Subspace(constraints.Constraint):
    """Fields whose difference from `loc` has no part in a null space."""

    event_dim = 1

    def __init__(self, loc: Array, null: Components | Array):
        self.loc, self.null = loc, null

    @property
    def nullity(self) -> Array | int:
        null = self.null
        return jnp.sum(null.first) if isinstance(null, Components) else null.shape[-1]

    def level(self, x: Array) -> Array:
        """That part: on a graph, the mean of `x − loc` over each component."""
        if isinstance(self.null, Components):
            return self.null.mean((x - self.loc).T).T
        return (x - self.loc) @ self.null @ self.null.T

    def __call__(self, x: Array) -> Array:
        size = jnp.max(jnp.abs(x) + jnp.abs(self.loc), axis=-1, keepdims=True)
        # Centring leaves the round-off of a level, whose scale is one.
        return jnp.all(jnp.abs(self.level(x)) <= leeway(size.dtype) * (size + 1), -1)

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.broadcast_to(self.loc, prototype.shape)

    def tree_flatten(self) -> tuple:
        return (self.loc, self.null), (("loc", "null"), {})


@biject_to.register(_Subspace)
class _Centre(Transform):
    """Takes the level in the null space away, and gives it a standard normal law.

    The number of components may be traced, so no coordinate can be dropped. The levels
    are independent of the field and integrate to one, so its law is exact.
    """

    domain = constraints.real_vector

    def __init__(self, subspace: _Subspace):
        self.subspace = subspace

    @property
    def codomain(self) -> constraints.Constraint:
        return self.subspace

    def __call__(self, x: Array) -> Array:
        return x - self.subspace.level(x)

    def _inverse(self, y: Array) -> Array:
        return y

    def log_abs_det_jacobian(
        self, x: Array, y: Array, intermediates: None = None
    ) -> Array:
        distance = jnp.sum(self.subspace.level(x) ** 2, axis=-1)
        return -0.5 * (distance + self.subspace.nullity * LOG_2PI)

    def tree_flatten(self) -> tuple:
        return (self.subspace,), (("subspace",), {})


# These are compiled so that their inputs are traced, and so give NaN for bad values.
@eqx.filter_jit
def _each(function: Callable, cov: Operator | Array, result: str) -> Array:
    if isinstance(cov, Operator):
        return function(cov)
    return jnp.vectorize(function, signature=f"(n,n)->{result}")(cov)


@eqx.filter_jit
def _log_prob(cov: Operator | Array, residual: Array) -> Array:
    zero = jnp.zeros(residual.shape[-1], residual.dtype)
    if len(cov.shape) == 2:
        return densities.log_prob(zero, cov, residual)
    return jnp.vectorize(densities.log_prob, signature="(n),(n,n),(n)->()")(
        zero, cov, residual
    )


@eqx.filter_jit
def _draws(key: PRNGKeyArray, cov: Operator | Array, shape: tuple[int, ...]) -> Array:
    zero = jnp.zeros(cov.shape[-1], cov.dtype)
    if len(cov.shape) == 2:
        return densities.sample(key, zero, cov, shape)

    def one(index: Array, matrix: Array) -> Array:
        return densities.sample(jax.random.fold_in(key, index), zero, matrix)

    index = jnp.arange(math.prod(shape)).reshape(shape)
    return jnp.vectorize(one, signature="(),(n,n)->(n)")(index, cov)


@kl_divergence.register(MultivariateNormal, MultivariateNormal)
@eqx.filter_jit
def _divergence(p: MultivariateNormal, q: MultivariateNormal) -> Array:
    arguments = p.loc, p.cov, q.loc, q.cov
    shared = {i for i in (1, 3) if isinstance(arguments[i], Operator)}
    cores = [core for i, core in enumerate(["(n)", "(n,n)"] * 2) if i not in shared]
    return jnp.vectorize(
        densities.dist_kl_divergence,
        excluded=shared,
        signature=",".join(cores) + "->()",
    )(*arguments)


@kl_divergence.register(MultivariateNormal, DenseNormal)
@kl_divergence.register(DenseNormal, MultivariateNormal)
def _mixed_divergence(p: Distribution, q: Distribution) -> Array:
    def ours(normal: Distribution) -> MultivariateNormal:
        if isinstance(normal, MultivariateNormal):
            return normal
        return MultivariateNormal(normal.mean, normal.covariance_matrix)

    return _divergence(ours(p), ours(q))
