"""The lazy covariance after an update in data space, and that update itself."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._core import rules
from .._core.algebra import Picker, add, congruence
from .._core.dense_factor import CholeskyFactor
from .._core.evidence import Evidence, Update
from .._core.factor import NOT_SEMIDEFINITE, Columns, Factor, Need, Scalar, Vector
from .._core.operator import Operator, clip_variance, for_each_member
from .._core.refusal import checked, require
from .._core.restriction import masked, submatrix
from .._core.selection import Mask, Selection
from .._numerics import dense
from .._numerics.batching import CHUNK_ENTRIES, map_chunks, rarely, specialized
from .._numerics.roundoff import epsilon, leeway, safe_sqrt
from .dense import Dense
from .diagonal import Diagonal, pooled
from .inverse.combine import noise_weight

TOO_VAGUE = (
    "The prior is so much wider than the noise that rounding loses the noise. Give "
    "the prior as a precision, `inv(Q)`, or use float64."
)


class Formed(Dense):
    """A stored posterior. Like a lazy one, it checks its variances when it is read."""

    @for_each_member
    @checked
    def as_matrix(self) -> Float[Array, "n n"]:
        change = self.variance() - self.diagonal()
        return dense.add_diagonal(self.matrix + 0 * jnp.sum(change), change)


class Posterior(Operator):
    """`scale · (K − K Hᵀ S⁻¹ H K)[keep, keep]`, with `S = H K Hᵀ + R` factorised."""

    prior: Operator
    design: Operator
    noise: Operator | None
    mask: Mask | None
    innovation: Factor
    keep: Selection
    scale: Scalar
    complete: bool = eqx.field(static=True, default=False)
    """Whether `keep` is all that was not observed exactly."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.keep), len(self.keep)

    @property
    def dtype(self) -> np.dtype:
        return self.prior.dtype

    @property
    def symmetric(self) -> bool:
        return True

    def is_batched(self) -> bool:
        return self.scale.ndim > 0

    def transpose(self) -> Operator:
        return self

    def _seen(self, rows: Array) -> Array:
        return rows if self.mask is None else self.mask.keep[:, None] * rows

    def cross(self, variables: Selection) -> Float[Array, "m k"]:
        """`H K[:, variables]`."""
        if isinstance(self.design, Picker):
            return self._seen(self.prior.block(variables, self.design.selection).T)
        everything = Selection(None, self.keep.size)
        if self.design.shape[0] < len(variables):
            pulled = self.prior.matmul(self.design.transpose().as_matrix())
            return self._seen(variables.take(pulled).T)
        return self._seen(self.design.matmul(self.prior.block(everything, variables)))

    def push(self, weights: Float[Array, "m k"]) -> Columns:
        """`K[keep] Hᵀ weights`."""
        # Gathering much of a dense matrix costs more than multiplying by all of it.
        gather = not isinstance(self.prior, Dense) or 16 * len(weights) < self.keep.size
        if isinstance(self.design, Picker) and (
            gather or self.keep.size <= dense.LARGE
        ):
            rows = submatrix(self.prior, self.keep, self.design.selection)
            return rows.matmul(weights)
        return self.keep.take(
            self.prior.matmul(self.design.transpose().matmul(weights))
        )

    def _corrected(self, field: Columns, error: Array | float = 0.0) -> Columns:
        """What is left of a field once the data are used to predict it."""
        data = self._seen(self.design.matmul(field) + error)
        return self.keep.take(field) - self.push(self.innovation.solve(data))

    def matmul(self, x: Columns) -> Columns:
        return self.scale * self._corrected(self.prior.matmul(self.keep.spread(x)))

    def _explained(self) -> Vector:
        rows, n = self.design.shape

        def at_once(cov: Posterior) -> Vector:
            return cov.innovation.inv_quad(cov.cross(cov.keep))

        def in_chunks(cov: Posterior, height: int) -> Vector:
            def chunk(index: Array) -> Vector:
                return cov.innovation.inv_quad(cov.cross(Selection(index, n)))

            return map_chunks(chunk, cov.keep.indices(), height)

        if not isinstance(self.prior, Dense):
            return at_once(self) if rows * n <= 2**26 else in_chunks(self, max(rows, n))
        height = 8 * rows
        small = height * len(self.keep) <= CHUNK_ENTRIES
        if small or not isinstance(self.design, Picker):
            return at_once(self)
        # Small chunks reuse one buffer, but each would make its own n × n gradient.
        return specialized(at_once, single=lambda cov: in_chunks(cov, height))(self)

    def diagonal(self) -> Vector:
        prior = self.keep.take(self.prior.diagonal())
        magnitude = self.keep.take(self.prior.magnitude())
        return self.scale * clip_variance(prior - self._explained(), magnitude)

    def magnitude(self) -> Vector:
        return jnp.abs(self.scale) * self.keep.take(self.prior.magnitude())

    def block(self, rows: Selection, columns: Selection) -> Float[Array, "r c"]:
        if rows is not columns:
            rows, columns = rows.within(self.keep), columns.within(self.keep)
            solved = self.innovation.solve(self.cross(columns))
            explained = dense.matmul(self.cross(rows).T, solved)
            return self.scale * (self.prior.block(rows, columns) - explained)
        return self.scale * self.formed(rows).as_matrix()

    def formed(self, rows: Selection) -> "Formed":
        """A principal block, before `scale`."""
        rows = rows.within(self.keep)
        prior = dense.symmetrize(self.prior.block(rows, rows))
        block = prior - self.innovation.gram(self.cross(rows))
        return Formed(block, rows.take(self.prior.magnitude()), True)

    def submatrix(self, rows: Selection, columns: Selection) -> Operator | None:
        if rows is not columns:
            return None
        return dataclasses.replace(self, keep=rows.within(self.keep), complete=False)

    def scaled(self, scalar: Scalar) -> Operator:
        return dataclasses.replace(self, scale=scalar * self.scale)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        """Matheron's rule: draw from the prior, and update the draw."""
        prior_key, noise_key = jax.random.split(key)
        error = 0.0 if self.noise is None else self.noise.draw(noise_key, count)
        root = require(self.scale >= 0, NOT_SEMIDEFINITE) * safe_sqrt(self.scale)
        return root * self._corrected(self.prior.draw(prior_key, count), error)

    def _uses_prior_factor(self) -> bool:
        whole = self.noise is not None and self.keep.index is None
        large = len(self.keep) > 128 and not isinstance(self.prior, Dense)
        return large and (whole or self.complete)

    def factor(self, need: Need) -> Factor:
        if not self._uses_prior_factor():
            return super().factor(need)
        scale = self.scale * require(self.scale > 0, NOT_SEMIDEFINITE)
        return PosteriorFactor(self, self.prior.factor(Need.DEFINITE), scale)

    def plan(self) -> str:
        lazy = "lazy: products, variances and draws reuse the factor of the data"
        if self._uses_prior_factor():
            return f"{lazy}; solves use the prior's ({self.prior.plan()})"
        return f"{lazy}; solves are a {super().plan()}"


class PosteriorFactor(Factor):
    """The posterior precision is `(K⁻¹ + Hᵀ R⁻¹ H)[keep, keep]`."""

    cov: Posterior
    prior: Factor
    scale: Scalar

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.cov.in_structure()

    def solve(self, rhs: Columns) -> Columns:
        cov = self.cov
        solved = cov.keep.take(self.prior.solve(cov.keep.spread(rhs)))
        if cov.noise is not None:
            weighted = noise_weight(cov.noise, cov.mask).matmul(cov.design.matmul(rhs))
            solved += cov.design.transpose().matmul(weighted)
        return solved / self.scale

    def logdet(self) -> Scalar:
        cov = self.cov
        logdet = self.prior.logdet() - cov.innovation.definite().logdet()
        if cov.noise is not None:
            logdet += masked(cov.noise, cov.mask).factor(Need.DEFINITE).logdet()
        return logdet + len(cov.keep) * jnp.log(self.scale)


def innovation_cov(prior: Operator, evidence: Evidence) -> Operator:
    """`H K Hᵀ + R`, with the identity in the rows that were not seen."""
    cov = congruence(evidence.design, prior)
    cov = cov if evidence.noise is None else add(cov, evidence.noise)
    return masked(cov, evidence.mask)


def posterior_of(
    prior: Operator,
    evidence: Evidence,
    keep: Selection | None = None,
    kind: Callable[..., Posterior] = Posterior,
) -> tuple[Vector, Posterior]:
    """The shift of the mean and the covariance, of `keep` or of every variable."""
    valid = prior.verify_symmetric(evidence.selection)
    innovation = innovation_cov(prior, evidence)
    factor: Factor
    if isinstance(innovation, Dense) and evidence.noise is None:
        # Its symmetry is the prior's, so a second pass over it would be wasted.
        factor = CholeskyFactor.of(
            innovation.matrix,
            innovation.magnitude(),
            Need.SEMIDEFINITE,
            lambda: innovation_cov(prior, evidence).as_matrix(),
        )
    else:
        factor = innovation.factor(Need.SEMIDEFINITE)
    weights = factor.solve(evidence.residual[:, None])
    valid *= factor.verify_fit(evidence.residual, weights[:, 0], evidence.size)
    cov = kind(
        prior,
        evidence.design,
        evidence.noise,
        evidence.mask,
        factor,
        Selection(None, prior.shape[0]) if keep is None else keep,
        jnp.asarray(valid, prior.dtype),
        keep is not None,
    )
    if evidence.noise is not None:
        valid *= _verify_noise_counts(cov, evidence.noise.diagonal(), innovation)
        cov = dataclasses.replace(cov, scale=jnp.asarray(valid, prior.dtype))
    return valid * cov.push(weights)[:, 0], cov


def _verify_noise_counts(cov: Posterior, noise: Vector, innovation: Operator) -> Scalar:
    """Refuse if rounding lost the noise of a row, and the answer depends on it."""
    eps, factor = epsilon(cov.dtype), cov.innovation
    lost = (noise > 0) & (noise < 4 * eps * innovation.magnitude())
    lost = jnp.any(cov._seen(lost[:, None]))
    if not isinstance(cov.design, Dense) or not isinstance(factor, CholeskyFactor):
        return require(~lost, TOO_VAGUE)

    def matters() -> Array:
        vanished = cov.diagonal() < leeway(cov.dtype) * cov.magnitude()
        return jnp.any(vanished) | jnp.any(factor.jitter > 0)

    return require(~(lost & rarely(lost, matters, lambda: lost)), TOO_VAGUE)


@rules.updates.register(Operator, priority=-100)
def update_in_data_space(
    prior: Operator, evidence: Evidence, kind: Callable[..., Posterior] = Posterior
) -> Update:
    def log_evidence() -> Scalar:
        factor = innovation_cov(prior, evidence).factor(Need.DEFINITE)
        return prior.verify_symmetric(evidence.selection) * evidence.log_density(factor)

    return Update(lambda: posterior_of(prior, evidence, kind=kind), log_evidence)


def update_by_mask(prior: Operator, evidence: Evidence) -> Update | None:
    """Restate readings by index as a reading of every variable and a mask."""
    picked, noise = evidence.selection, evidence.noise
    readings = None if picked is None or picked.index is None else pooled(evidence)
    if picked is None or readings is None:
        return None
    if isinstance(noise, Diagonal):
        even = noise.uniform and picked.unique
        noise = Diagonal(noise.values if even else readings.variance, picked.size, True)
    update = rules.updates(prior, readings.evidence.replace(noise=noise))
    return Update(
        update.posterior, lambda: update.log_evidence() + readings.log_remainder()
    )
