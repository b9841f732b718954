"""The update in covariance form: `K − K Hᵀ S⁻¹ H K`, with `S = H K Hᵀ + R`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._core import rules
from .._core.algebra import add
from .._core.dense import Dense, is_dense
from .._core.factor import Columns, Factor, Vector, frozen, implicit_solve
from .._core.general import is_refinable
from .._core.operator import Operator
from .._core.products import Congruence, congruence
from .._core.refusal import Guard, require, unless_cancelled
from .._core.restriction import Submatrix, masked, submatrix
from .._core.rows import Rows
from .._core.variances import floored_variance
from .._numerics import dense, effort, roundoff, sizes, white
from .._numerics.batching import map_chunks
from .evidence import Evidence, Readings

Data = Float[Array, "m k"]

TOO_VAGUE = (
    "The prior is so wide in some direction that rounding has lost what these "
    "variances depend on. Give it as `flat` or as a precision, or narrow it."
)


def read_cov(prior: Operator, design: Operator) -> Operator:
    """`H K Hᵀ`. A dense design keeps its parts, which know the size of round-off."""
    if isinstance(design, Dense):
        return Congruence(design, prior)
    read = congruence(design, prior)
    # This form solves for each row, whatever other methods a subclass may have.
    return (
        Congruence(read.transform, read.cov) if isinstance(read, Congruence) else read
    )


def innovation_cov(prior: Operator, evidence: Evidence) -> Operator:
    """`H K Hᵀ + R`, with the identity in the rows that were not seen."""
    cov = read_cov(prior, evidence.design)
    cov = cov if evidence.noise is None else add(cov, evidence.noise)
    return masked(cov, evidence.mask)


class VarianceRequest(NamedTuple):
    """What a rule in `rules.variances` is asked: some variances of this posterior."""

    form: "CovarianceForm"
    variables: Rows

    @property
    def is_small(self) -> bool:
        """Whether so few are wanted that a solve for each is the cheaper way."""
        return self.variables.index is not None and sizes.is_small(len(self.variables))


class CovarianceForm:
    """A prior, evidence and the factor of S, for the length of one call.

    A variable that is read tightly is its reading less the noise. So its part in the
    formula is played by that noise, and nothing of the prior's size is subtracted.
    """

    def __init__(self, prior: Operator, evidence: Evidence, factor: Factor):
        self.prior, self.evidence, self.factor = prior, evidence, factor
        self.design, self.mask = evidence.design, evidence.mask
        self.innovation = innovation_cov(prior, evidence)
        self.anchors = self._find_anchors()

    def _find_anchors(self) -> Rows | None:
        """For each variable, the row that reads it tightly, if any does."""
        rows, noise = self.evidence.rows, self.evidence.noise
        if rows is None or len(rows) == 0:
            return None
        m, tight = len(rows), self.evidence.seen
        if noise is not None:
            tight &= 2 * noise.diagonal() <= self.innovation.magnitude()
        if rows.index is None:
            return Rows(m, None, tight)
        slots = jnp.where(tight, jnp.arange(m, dtype=jnp.int32), m)
        slots = jnp.full(rows.size, m, jnp.int32).at[rows.index].min(slots)
        return Rows(m, jnp.minimum(slots, m - 1), slots < m, unique=False)

    def _anchors_of(self, variables: Rows) -> Rows:
        assert self.anchors is not None
        slots, tight = map(
            variables.take, (self.anchors.indices(), self.anchors.flags())
        )
        return Rows(self.anchors.size, slots, tight, unique=False)

    def _noise_times(self, x: Data) -> Data:
        noise = self.evidence.noise
        return jnp.zeros_like(x) if noise is None else noise.matmul(self.mask.take(x))

    def _read(self, field: Columns) -> Data:
        return self.mask.take(self.design.matmul(field))

    def _push(self, weights: Data) -> Columns:
        """`K Hᵀ weights`."""
        rows, weights = self.evidence.rows, self.mask.take(weights)
        if rows is not None and not is_dense(self.prior):
            read = submatrix(self.prior, rows.listed(), Rows(rows.size))
            # A mere view would multiply by all of a prior that has no fast product.
            if not (isinstance(read, Submatrix) and self.prior._draws_densely()):
                return read.transpose().matmul(weights)
            return map_chunks(
                lambda index: dense.matmul(
                    self.cross(Rows(rows.size, index)).T, weights
                ),
                jnp.arange(rows.size),
                len(rows),
            )
        n = self.prior.shape[0]
        if rows is not None and (sizes.is_small(n) or sizes.is_sliver(len(rows), n)):
            return dense.matmul(weights.T, self.cross(Rows(n))).T
        return self.prior.matmul(self.design.transpose().matmul(weights))

    def _either(self, field: Columns, data: Data) -> Columns:
        """`field`, but at each anchored variable its row of `data`."""
        if self.anchors is None:
            return field
        return ~self.anchors.flags()[:, None] * field + self.anchors.take(data)

    def cross(self, variables: Rows) -> Data:
        """`H K[:, variables]`."""
        rows = self.evidence.rows
        if rows is not None:
            return self.mask.take(self.prior.block(rows.listed(), variables))
        if self.design.shape[0] < len(variables):
            pulled = Congruence(self.design, self.prior).cross()
            return self.mask.take(variables.take(pulled).T)
        return self._read(self.prior.block(Rows(variables.size), variables))

    def _anchored_cross(self, variables: Rows) -> Data:
        cross, noise = self.cross(variables), self.evidence.noise
        if self.anchors is None:
            return cross
        anchors = self._anchors_of(variables)
        if noise is None:
            return ~anchors.flags() * cross
        own = self.mask.take(noise.block(Rows(anchors.size), anchors.listed()))
        return ~anchors.flags() * cross - anchors.flags() * own

    def _anchored(self, variables: Rows, own: Vector, noise: Readings | None) -> Vector:
        """The prior's values, or the noise's where a variable is anchored."""
        own = variables.take(own)
        if self.anchors is None:
            return own
        anchors = self._anchors_of(variables)
        return ~anchors.flags() * own + (0 if noise is None else anchors.take(noise))

    def shift(self, data: Data) -> tuple[Columns, Data]:
        """The posterior mean for this data, and the weights `S⁻¹ data`."""
        if isinstance(self.design, Dense) and effort.assumes():
            # A gradient then passes through products with vectors, and not through S.
            solve = frozen(self.factor).solve
            weights = implicit_solve(self.innovation.matmul, solve, data)
        else:
            weights = self.factor.solve(data)
        shift = self._either(self._push(weights), data - self._noise_times(weights))
        return shift, weights

    def misfit(self, weights: Readings) -> Readings | None:
        """The part of the data that jitter explains, if it is not on the diagonal."""
        return None

    def matmul(self, x: Columns) -> Columns:
        if effort.assumes() and 2 * x.shape[1] > len(x):  # The entries cost less.
            every = Rows(len(x))
            return dense.matmul(self.block(every, every), x)
        free, own = x, jnp.zeros((len(self.mask), x.shape[1]), x.dtype)
        if self.anchors is not None:
            free, own = ~self.anchors.flags()[:, None] * x, self.anchors.spread(x)
        field = self.prior.matmul(free)
        weights = self.factor.solve(
            self._read(field) - self.mask.take(self._noise_times(own))
        )
        result = self._either(
            field - self._push(weights), self._noise_times(own + weights)
        )
        return self._unless_swamped() * result

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        """Matheron's rule: draw from the prior, and update the draw."""
        prior_key, noise_key = white.split(key)
        field = self.prior.draw(prior_key, count)
        data, error = self._read(field), self.evidence.errors(noise_key, count)
        weights = self.factor.solve(data + error)
        result = self._either(
            field - self._push(weights), self._noise_times(weights) - error
        )
        return self._unless_swamped() * result

    def magnitude(self, variables: Rows) -> Vector:
        noise = self.evidence.noise
        return self._anchored(
            variables, self.prior.magnitude(), noise and noise.magnitude()
        )

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        own, noise = self.prior.block(rows, columns), self.evidence.noise
        if self.anchors is not None:
            down, across = self._anchors_of(rows), self._anchors_of(columns)
            own *= ~down.flags()[:, None] & ~across.flags()
            if noise is not None:
                both = down.flags()[:, None] & across.flags()
                own += both * noise.block(down.listed(), across.listed())
        cross = self._anchored_cross(rows)
        if rows is not columns:
            solved = self.factor.solve(self._anchored_cross(columns))
            return self._unless_swamped() * (own - dense.matmul(cross.T, solved))
        block = dense.symmetrize(own) - self.factor.gram(cross)
        return self._verify_digits(dense.diagonal(block), self.magnitude(rows)) * block

    def pairs(self, rows: Array, columns: Array) -> tuple[Vector, Array]:
        """Entries at a solve for each reading, and whether they kept their digits."""
        every, noise = Rows(self.prior.shape[0]), self.evidence.noise
        own, size = self.prior._pairs(rows, columns), self.prior.diagonal()
        size = self._anchored(every, size, noise and noise.diagonal())
        if self.anchors is not None:
            tight = self.anchors.flags()
            own = jnp.where(
                tight[rows] | tight[columns], (rows == columns) * size[rows], own
            )
        cross = self._anchored_cross(every)
        solved = self.factor.solve(cross)
        down, across = jnp.asarray(rows), jnp.asarray(columns)
        explained = map_chunks(
            lambda some: jnp.sum(
                cross[:, down[some]] * solved[:, across[some]], axis=0
            ),
            jnp.arange(len(rows)),
            len(cross),
        )
        left = size - jnp.sum(cross * solved, axis=0)
        clear = left >= roundoff.margin(left.dtype, len(cross)) * size
        return own - explained, jnp.all(clear[rows] & clear[columns])

    def variances(self, variables: Rows) -> Vector:
        values = rules.variances(self.prior, VarianceRequest(self, variables))
        values = self.one_by_one(variables) if values is None else values
        magnitude = lax.stop_gradient(self.magnitude(variables))
        return self._verify_digits(values, magnitude) * floored_variance(
            values, magnitude
        )

    def one_by_one(self, variables: Rows) -> Vector:
        """Some variances, at a solve for each."""
        (m, n), noise = self.design.shape, self.evidence.noise

        def explained(index: Array) -> Vector:
            some = variables if len(index) == len(variables) else Rows(n, index)
            return self.factor.inv_quad(self._anchored_cross(some))

        own = self._anchored(
            variables, self.prior.diagonal(), noise and noise.diagonal()
        )
        # What is no larger than a stored prior or design needs no chunks.
        held = is_dense(self.prior) or isinstance(self.design, Dense)
        return own - map_chunks(
            explained, variables.indices(), 1 if held else _height(m, n)
        )

    def read_variances(self) -> Readings:
        """`R − R S⁻¹ R`: the variance of what each independent row reads."""
        noise = self.evidence.variances
        assert noise is not None
        if self.evidence.noise is None:
            return noise
        return noise * (1 - noise * self.factor.inverse_diagonal())

    def _verify_digits(self, variances: Vector, magnitude: Vector) -> Guard:
        """Doubt variances that have cancelled, and refuse those lost to a wide part."""
        refinable, m = is_refinable(self.innovation), len(self.mask)
        valid = unless_cancelled(variances, magnitude, m, refinable)
        if not self.prior._keeps_digits() or self.evidence.noise is None:
            return valid
        least = 64 * roundoff.arithmetic_epsilon(variances.dtype) * magnitude
        exact = self.evidence.has_exact_rows()
        return valid * require(exact | ~(jnp.abs(variances) < least), TOO_VAGUE)

    def _unless_swamped(self) -> Guard:
        """Doubt a result if rounding the prior rivals the noise that it must keep."""
        noise = self.evidence.noise
        if noise is None:
            return 1.0
        own, total = noise.diagonal(), self.innovation.magnitude()
        own = jnp.where(self.evidence.seen & (own > 0), own, total)
        return unless_cancelled(own, total, refinable=is_refinable(self.innovation))


def _height(m: int, n: int) -> int:
    """The numbers that one variance holds: few rows are read without a whole field."""
    return m if sizes.is_tiny(m) else max(m, n)
