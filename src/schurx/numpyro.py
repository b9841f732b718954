"""A NumPyro distribution for any covariance. It needs the `numpyro` extra."""

import copy
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution, constraints
from numpyro.distributions import MultivariateNormal as DenseNormal
from numpyro.distributions.batch_util import promote_batch_shape
from numpyro.distributions.kl import kl_divergence
from numpyro.distributions.transforms import Transform, biject_to
from numpyro.distributions.util import validate_sample

from ._core.factor import Factor, Need
from ._core.general import factor_of, holds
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
from ._gaussian.evidence import LOG_2PI
from ._numerics.roundoff import leeway

__all__ = ["MultivariateNormal"]


class _Batch(eqx.Module):
    """Covariances whose arrays all begin with the axes of `shape` that they have."""

    covs: Operator | Array
    axes: int = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)
    """Those axes, with any of length 1 that align them with the distribution's."""

    @property
    def index(self) -> Int[Array, "*batch"]:
        return jnp.arange(math.prod(self.shape)).reshape(self.shape)

    def __getitem__(self, index: Int[Array, ""]) -> Operator | Array:
        if not self.axes:
            return self.covs
        return jax.tree.map(lambda x: lax.collapse(x, 0, self.axes)[index], self.covs)

    # Compiled, its inputs are traced, and so give NaN for bad values.
    @eqx.filter_jit
    def map(self, function: Callable, signature: str, *arrays: Array) -> Array:
        """`function(cov, *arrays)`, vectorised. Other axes share a factor."""
        return jnp.vectorize(
            lambda index, *arrays: function(self[index], *arrays), signature=signature
        )(self.index, *arrays)


class _Semidefinite(constraints.Constraint):
    event_dim = 2

    def __call__(self, cov: Operator | Array) -> Array:
        axes = len(cov.shape) - 2
        return _Batch(cov, axes, cov.shape[:axes]).map(_is_semidefinite, "()->()")

    def tree_flatten(self) -> tuple:
        return (), ((), {})


def _is_semidefinite(cov: Operator | Array) -> Array:
    return jnp.asarray(holds(as_covariance(cov, "cov"), Need.SEMIDEFINITE))


def _leading(tree: Any) -> tuple[int, ...]:
    return next((jnp.shape(leaf) for leaf in jax.tree.leaves(tree)), ())


class MultivariateNormal(Distribution):
    """N(loc, cov) for NUTS, SVI, plates, `scan` and `Predictive`.

    Bad values give NaN and never raise, so a sampler rejects the step and goes on.
    With an `intrinsic` covariance, inference keeps to its subspace.

    Args:
        loc: A scalar or `(*batch, n)`. A batch of means shares one factorisation.
        cov: Any n × n covariance, or an array `(*batch, n, n)`.
        validate_args: True makes concrete bad values raise here, at the cost of a
            factorisation. NumPyro's global switch checks only the samples.

    Examples:
        >>> import jax.numpy as jnp, schurx as sx
        >>> from schurx.numpyro import MultivariateNormal
        >>> normal = MultivariateNormal(0.0, sx.inv(jnp.eye(2)))
        >>> round(float(normal.log_prob(jnp.zeros(2))), 4)
        -1.8379
    """

    arg_constraints = {"loc": constraints.real_vector, "cov": _Semidefinite()}
    reparametrized_params = ["loc", "cov"]
    pytree_data_fields = ("loc", "cov")
    pytree_aux_fields = ("_ranks",)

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
        self._ranks = len(batch), self.loc.ndim, len(_leading(self.cov))
        super().__init__(batch, (n,), validate_args=bool(validate_args))
        if validate_args is None:
            self._validate_args = Distribution._validate_args  # type: ignore[misc, has-type]

    @classmethod
    def infer_shapes(cls, loc: tuple = (), cov: tuple = ()) -> tuple[tuple, tuple]:
        shape = jnp.broadcast_shapes(loc, cov[:-1])
        return shape[:-1], shape[-1:]

    def _aligned(self) -> tuple[Array, _Batch]:
        """`scan` and `vmap` put axes first, which must not meet its own."""
        batch, loc_rank, cov_rank = self._ranks

        def spread(shape: tuple[int, ...], added: int) -> tuple[int, ...]:
            gap = (1,) * (batch + added - len(shape)) if added > 0 else ()
            return (*shape[:added], *gap, *shape[added:])

        means = spread(self.loc.shape[:-1], self.loc.ndim - loc_rank)
        added = len(_leading(self.cov)) - cov_rank
        own = _leading(self.cov)[: added if is_operator(self.cov) else -2]
        covs = _Batch(self.cov, len(own), spread(own, added))
        return self.loc.reshape(*means, *self.event_shape), covs

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> constraints.Constraint:
        if isinstance(self.cov, Operator) and self.cov._on_a_subspace:
            return _Subspace(*self._aligned())
        return constraints.real_vector

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        loc, covs = self._aligned()
        shape = (*sample_shape, *jnp.broadcast_shapes(self.batch_shape, covs.shape))
        return jnp.add(*jnp.broadcast_arrays(loc, _draws(key, covs, shape)))

    @validate_sample
    def log_prob(self, value: Float[Array, "*batch n"]) -> Float[Array, "*batch"]:
        loc, covs = self._aligned()
        return _log_prob(covs, _minus(as_array(value, "value", loc.dtype), loc))

    @property
    def mean(self) -> Array:
        return self._broadcast(self._aligned()[0], self.shape())

    mode = mean

    @property
    def variance(self) -> Array:
        variances = self._aligned()[1].map(densities.variance, "()->(n)")
        return self._broadcast(variances, self.shape())

    def entropy(self) -> Array:
        entropies = self._aligned()[1].map(densities.entropy, "()->()")
        return self._broadcast(entropies, self.batch_shape)

    @staticmethod
    def _broadcast(x: Array, shape: tuple[int, ...]) -> Array:
        return jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, shape))


@promote_batch_shape.register
def _promoted(normal: MultivariateNormal) -> MultivariateNormal:
    (loc, covs), promoted = normal._aligned(), copy.copy(normal)
    shapes = normal.batch_shape, loc.shape[:-1], covs.shape
    promoted._batch_shape = jnp.broadcast_shapes(*shapes)
    return promoted


def _minus(a: Array, b: Array) -> Array:
    return jnp.subtract(*jnp.broadcast_arrays(a, b))


def _on_subspace(cov: Operator) -> Factor:
    """Nothing that is asked of it here reads a factorisation, so none is compiled."""
    return factor_of(cov, Need.DEFINITE, subspace=True)


def _null_part(cov: Operator, x: Array) -> Array:
    return _on_subspace(cov).null_part(x[:, None])[:, 0]


def _nullity(cov: Operator) -> Array | None:
    return _on_subspace(cov).nullity()


class _Subspace(constraints.Constraint):
    """Fields whose difference from `loc` has no part in a null space."""

    event_dim = 1

    def __init__(self, loc: Array, covs: _Batch):
        self.loc, self.covs = loc, covs

    def level(self, x: Array) -> Array:
        """That part: on a graph, the mean of `x − loc` over each component."""
        return self.covs.map(_null_part, "(),(n)->(n)", _minus(x, self.loc))

    def __call__(self, x: Array) -> Array:
        size = jnp.max(_minus(jnp.abs(x), -jnp.abs(self.loc)), axis=-1, keepdims=True)
        # Centring leaves the round-off of a level, whose scale is one.
        return jnp.all(jnp.abs(self.level(x)) <= leeway(size.dtype) * (size + 1), -1)

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.broadcast_to(self.loc, prototype.shape)

    def tree_flatten(self) -> tuple:
        return (self.loc, self.covs), (("loc", "covs"), {})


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
        nullity = self.subspace.covs.map(_nullity, "()->()")
        return -0.5 * _minus(distance, -LOG_2PI * nullity)

    def tree_flatten(self) -> tuple:
        return (self.subspace,), (("subspace",), {})


def _centred_log_prob(cov: Operator | Array, residual: Array) -> Array:
    return densities.log_prob(0, cov, residual)


@eqx.filter_jit
def _log_prob(covs: _Batch, residual: Array) -> Array:
    if not covs.axes:
        return _centred_log_prob(covs.covs, residual)
    return covs.map(_centred_log_prob, "(),(n)->()", residual)


@eqx.filter_jit
def _draws(key: PRNGKeyArray, covs: _Batch, shape: tuple[int, ...]) -> Array:
    if not covs.axes:
        return densities.sample(key, 0, covs.covs, shape)

    def one(cov: Operator | Array, number: Array) -> Array:
        return densities.sample(jax.random.fold_in(key, number), 0, cov)

    return covs.map(one, "(),()->(n)", jnp.arange(math.prod(shape)).reshape(shape))


@kl_divergence.register(MultivariateNormal, MultivariateNormal)
@eqx.filter_jit
def _divergence(p: MultivariateNormal, q: MultivariateNormal) -> Array:
    (p_loc, p_covs), (q_loc, q_covs) = p._aligned(), q._aligned()

    def one(p_cov: Operator | Array, index: Array, p_loc: Array, q_loc: Array) -> Array:
        return densities.dist_kl_divergence(p_loc, p_cov, q_loc, q_covs[index])

    return p_covs.map(one, "(),(),(n),(n)->()", q_covs.index, p_loc, q_loc)


@kl_divergence.register(MultivariateNormal, DenseNormal)
@kl_divergence.register(DenseNormal, MultivariateNormal)
def _mixed_divergence(p: Distribution, q: Distribution) -> Array:
    def ours(normal: Distribution) -> MultivariateNormal:
        if isinstance(normal, MultivariateNormal):
            return normal
        return MultivariateNormal(normal.mean, normal.covariance_matrix)

    return _divergence(ours(p), ours(q))
