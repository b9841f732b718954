"""Roots of covariances: `R Rᵀ = cov`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core import general, rules
from .._core.checked import checked
from .._core.dense import Dense
from .._core.diagonal import Diagonal
from .._core.factor import Columns, Scalar
from .._core.general import densified, root_of
from .._core.inputs import MatrixLike, as_covariance
from .._core.low_rank import LowRankUpdate
from .._core.operator import Operator
from .._core.products import Congruence
from .._core.refusal import about, as_guard, guard_of, require
from .._numerics import sizes
from .._numerics.dense import matmul
from .._numerics.polar import symmetric_root
from .._numerics.white import Supply
from .posterior import Posterior
from .update import update
from .written_out import written_out

NEEDS_MORE = (
    "The careful method for this covariance takes more columns than its root has, and "
    "it is too large for a dense one. `sample` can still draw from it."
)


def root(cov: MatrixLike) -> Operator:
    """An n × p operator R with `R Rᵀ = cov`, which may be singular.

    So `loc + R z` has covariance `cov` for a standard normal z of length `R.shape[1]`.
    A dense matrix gives its Cholesky factor, and a `Kronecker` or `BlockDiag` the same
    structure of roots. Any other structure gives a lazy R, whose product costs what a
    draw does; p may then exceed n.

    `LowRankUpdate(0, U)` and its posteriors give k columns, `U T` with T symmetric. If
    U holds the scaled anomalies of an ensemble, those are the analysis anomalies of
    the ensemble transform Kalman filter.

    Examples:
        >>> import schurx as sx
        >>> sx.root([[4, 2], [2, 2]]).as_matrix().round(6).tolist()
        [[2.0, 0.0], [1.0, 1.0]]
        >>> prior = sx.LowRankUpdate(0, [[1, -1], [2, -2], [0, 0]])
        >>> sx.root(sx.observe(0, prior, [0], [1], 2)[1]).shape
        (3, 2)
    """
    return _root(as_covariance(cov, "cov"))


@checked
def _root(cov: Operator) -> Operator:
    with about("covariance"):
        return root_of(cov)


@rules.roots.register(Operator)
def _general_root(cov: Operator, _: None) -> Operator:
    if _is_best_dense(cov) or _has_foreign_draws(cov):
        return Dense(general.settled_root(cov).root())
    empty = Supply(jnp.zeros((0, 1), cov.dtype))
    valid = jnp.asarray(guard_of(cov.draw(empty, 1)), cov.dtype)  # type: ignore[arg-type]
    return Root(cov, valid, empty.used)


def _is_best_dense(cov: Operator) -> bool:
    return sizes.is_tiny(cov.shape[0]) or cov._draws_densely()


def _has_foreign_draws(cov: Operator) -> bool:
    """A structure from elsewhere takes its numbers from a key, and not from us.

    A flag would not do, since a user's subclass of one of ours would inherit it.
    """
    ours = type(cov).__module__.startswith(__name__.split(".")[0] + ".")
    return not ours or any(map(_has_foreign_draws, cov.children()))


class Root(Operator):
    """The linear map from standard normal numbers to a draw, or its transpose."""

    cov: Operator
    valid: Scalar
    width: int = eqx.field(static=True)
    transposed: bool = eqx.field(static=True, default=False)

    @property
    def shape(self) -> tuple[int, int]:
        n = self.cov.shape[0]
        return (self.width, n) if self.transposed else (n, self.width)

    @property
    def dtype(self) -> np.dtype:
        return self.cov.dtype

    def transpose(self) -> Operator:
        return self.replace(transposed=not self.transposed)

    def _color(self, white: Float[Array, "p k"]) -> Columns:
        (n, _), supply = self.cov.shape, Supply(white)
        with about("covariance"):
            draws = self.cov.draw(supply, white.shape[1])  # type: ignore[arg-type]
            if supply.used <= self.width:
                return draws
            if not (sizes.fits_in_reserve(n, n) and n <= self.width):
                return require(False, NEEDS_MORE) * draws
            return general.settled_root(self.cov).color(white[:n])

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        if x.shape[1] == 0:
            return jnp.zeros((self.shape[0], 0), self.dtype)
        guard = as_guard(self.valid)
        if not self.transposed:
            return guard * self._color(x)
        start = jnp.ones((self.width, x.shape[1]), self.dtype)
        return guard * jax.vjp(self._color, start)[1](x)[0]

    def _has_cheap_diagonal(self) -> bool:
        return False


def _is_of_low_rank(cov: Operator) -> bool:
    if isinstance(cov, Congruence):
        n, k = cov.transform.shape
        return isinstance(cov.transform, Dense) and k < n
    return isinstance(cov, LowRankUpdate) and cov.is_bare()


@rules.posterior_roots.register(LowRankUpdate | Congruence)
def _within_the_span(prior: Operator, cov: Posterior) -> Operator | None:
    """With `x = R u`, the data update the k standard normal numbers u."""
    if not _is_of_low_rank(prior):
        return None
    columns, model = densified(root_of(prior)), cov.model
    design = Dense(model.mask.take(model.design.matmul(columns)))
    white = Diagonal(jnp.ones((), cov.dtype), columns.shape[1], True)
    inner = written_out(update(white, model.replace(design=design)).posterior()[1])
    core = general.dense_root(inner.cov).root()
    turn = cov.guard() * symmetric_root(inner.transform.matmul(core))
    return Dense(cov.kept.take(model.settled(matmul(columns, turn))))
