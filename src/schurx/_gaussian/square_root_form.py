"""The update in square-root form, for a prior far wider than the noise.

The readings are first combined into uncorrelated ones, `T H`, so that no noise is ever
added to a wide prior. Each result is then refined as in Joseph's form: the gain is
taken out of a vector before the prior multiplies it, and not after.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.algebra import Sum
from .._core.dense_factor import CholeskyFactor
from .._core.factor import Columns, Need, Vector, frozen
from .._core.foreign import product_epsilon
from .._core.operator import Operator
from .._core.refusal import Guard, require
from .._core.rows import Rows
from .._core.square_root_factor import SquareRootFactor, roughened
from .._core.variances import floored_variance
from .._numerics import dense, effort, roundoff, sizes, square_root, white
from .._numerics.batching import CHUNK_ENTRIES, map_chunks, rarely
from .._numerics.dense import matmul
from .covariance_form import TOO_VAGUE, CovarianceForm, Data
from .evidence import Evidence, Readings


class SquareRootForm(CovarianceForm):
    factor: SquareRootFactor

    def __init__(self, prior: Operator, evidence: Evidence, factor: SquareRootFactor):
        super().__init__(prior, evidence, factor)
        self.rough = roughened(prior, factor.level)
        basis = factor.basis
        # A combination that cancels H is round-off, which a wide prior magnifies. So
        # every use must see the very same rounded rows, and XLA may not redo them.
        self.readings = lax.optimization_barrier(
            self.design.transpose().matmul(self.mask.take(basis.T))
        )
        """`(T H)ᵀ`."""
        self.gains = factor.valid * self.rough.matmul(self.readings)
        own = self._noise_of(jnp.eye(len(basis), dtype=basis.dtype))
        own += self.mask.others().take(basis.T)
        inner = square_root.gram(self.readings.T, self.gains)
        inner += square_root.gram(basis, own)
        self.inner = CholeskyFactor.of(
            inner, jnp.ones_like(factor.ridge), Need.DEFINITE
        )

    def _find_anchors(self) -> None:
        return None

    def _noise_of(self, weights: Data) -> Data:
        """`R Tᵀ weights`, with the noise as it was factorised."""
        weights = self.mask.take(matmul(self.factor.basis.T, weights))
        noise = self.evidence.noise
        own = (
            0 if noise is None else roughened(noise, self.factor.level).matmul(weights)
        )
        return self.mask.take(own + self.factor.ridge[:, None] * weights)

    def _solve(self, data: Data, field: Columns | None = None) -> Data:
        """The weights for `data − H field`."""
        combined = matmul(self.factor.basis, data)
        if field is not None:
            combined -= matmul(self.readings.T, field)
        return self.inner.solve(combined)

    def shift(self, data: Data) -> tuple[Columns, Data]:
        weights = self._solve(data)
        shift = matmul(self.gains, weights)
        step = self._solve(data - self._noise_of(weights), shift)
        shift += matmul(self.gains, step)
        return shift, matmul(self.factor.basis.T, weights + step)

    def misfit(self, weights: Readings) -> Readings:
        extra = self._jitter_times(self.design.transpose().matmul(weights[:, None]))
        return self._read(extra)[:, 0] + self.factor.ridge * weights

    def _jitter_times(self, x: Columns) -> Columns:
        fixed = frozen(self.prior)
        return self.factor.level * (roughened(fixed, 1.0).matmul(x) - fixed.matmul(x))

    def _joseph(self, x: Columns) -> tuple[Columns, Columns, Data]:
        """`P x`, and the a and w with `x = a + (T H)ᵀ w` and `P x = K a`."""
        weights = self.inner.solve(matmul(self.gains.T, x))

        def refine(state: tuple, _: None) -> tuple[tuple, None]:
            _, rest, weights = state
            field = self.rough.matmul(rest)
            step = -self._solve(self._noise_of(weights), field)
            field -= matmul(self.gains, step)
            return (field, rest - matmul(self.readings, step), weights + step), None

        start = x, x - matmul(self.readings, weights), weights
        field, rest, weights = lax.scan(refine, start, length=2)[0]

        def without_jitter() -> Columns:
            # The gain may come from a roughened prior, but its error is the true one's.
            extra = self._jitter_times(rest)
            return field - extra - matmul(self.gains, self._solve(0 * weights, extra))

        product = rarely(self.factor.level > 0, without_jitter, lambda: field)
        return product, rest, weights

    def matmul(self, x: Columns) -> Columns:
        return self.evidence.settled(self._joseph(self.evidence.settled(x))[0])

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        prior_key, noise_key = white.split(key)
        field = self.prior.draw(prior_key, count)
        error = self.evidence.errors(noise_key, count)
        return self.evidence.settled(field - self.shift(self._read(field) + error)[0])

    def _columns(self, index: Array) -> tuple[Columns, Vector]:
        """Some columns of the posterior, and the magnitudes of their variances."""
        n, dtype = self.prior.shape[0], self.prior.dtype
        units = self.evidence.settled(jax.nn.one_hot(index, n, dtype=dtype, axis=0))
        columns, rest, weights = self._joseph(units)
        rest, weights = lax.stop_gradient((rest, weights))
        noise = jnp.sum(
            matmul(self.factor.basis.T, weights) * self._noise_of(weights), 0
        )
        magnitude = frozen(self.prior)._magnitude_along(rest.T) + jnp.abs(noise)
        # Refinement leaves round-off even where the variance is zero. Its floor, ε
        # times the magnitude, is here just under ε² of the prior.
        least = product_epsilon(self.prior) ** 2.25 / roundoff.epsilon(dtype)
        magnitude += least * jnp.sum(self.prior.magnitude()[:, None] * units, axis=0)
        return self.evidence.settled(columns), lax.stop_gradient(magnitude)

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        def chunk(index: Array) -> Array:
            found, magnitude = self._columns(index)
            return jnp.concatenate([rows.take(found), magnitude[None]]).T

        found = map_chunks(chunk, columns.indices(), rows.size).T
        block, magnitude = found[:-1], found[-1]
        if rows is not columns:
            return block
        # Of each pair, the column with the smaller terms is the more accurate.
        better = jnp.where(magnitude < magnitude[:, None], block, block.T)
        block = jnp.where(
            magnitude == magnitude[:, None], dense.symmetrize(block), better
        )
        return self._verify_digits(dense.diagonal(block), magnitude) * block

    def _refined(self, index: Array) -> Float[Array, "k 2"]:
        columns, magnitude = self._columns(index)
        return jnp.stack([columns[index, jnp.arange(len(index))], magnitude], axis=1)

    def _variances(self, variables: Rows) -> tuple[Vector, Vector]:
        return effort.once((self, variables), lambda: self._find_variances(variables))

    def _find_variances(self, variables: Rows) -> tuple[Vector, Vector]:
        """The variances and their magnitudes. Only the most explained need refining."""
        n, index, m = variables.size, variables.indices(), len(self.mask)
        if len(index) <= m or sizes.is_tiny(len(index)):
            return tuple(map_chunks(self._refined, index, n).T)  # type: ignore[return-value]
        magnitude = lax.stop_gradient(variables.take(self.prior.magnitude()))
        plain = self.prior.diagonal() - self.inner.inv_quad(self.gains.T)
        found = jnp.stack([variables.take(plain), magnitude], axis=1)
        share = jnp.where(magnitude > 0, lax.stop_gradient(found[:, 0]) / magnitude, 1)
        width = max(min(max(m, 32), CHUNK_ENTRIES // n), 1)
        order = jnp.argsort(share)[: max(m, sizes.MOST_REFINED)]
        order = jnp.pad(order, (0, -len(order) % width), mode="edge").reshape(-1, width)

        @jax.checkpoint
        def chunk(some: Array) -> Array:
            lost = share[some[0]] < roundoff.margin(share.dtype)
            return rarely(lost, lambda: self._refined(index[some]), lambda: found[some])

        refined = lax.map(chunk, order).reshape(-1, 2)[: len(index)]
        found = found.at[order.ravel()[: len(index)]].set(refined)
        if len(index) > max(m, sizes.MOST_REFINED):
            found *= CovarianceForm._verify_digits(self, *found.T)
        return found[:, 0], found[:, 1]

    def magnitude(self, variables: Rows) -> Vector:
        return self._variances(variables)[1]

    def variances(self, variables: Rows) -> Vector:
        values, magnitude = self._variances(variables)
        return self._verify_digits(values, magnitude) * floored_variance(
            values, magnitude
        )

    def _verify_digits(self, variances: Vector, magnitude: Vector) -> Guard:
        """Refuse a filter step whose process noise drowned in the rounded state."""
        if not (isinstance(self.prior, Sum) and self.prior._keeps_digits()):
            return 1.0
        least = 16 * roundoff.epsilon(variances.dtype) * magnitude
        return require(self.evidence.has_exact_rows() | ~(variances < least), TOO_VAGUE)
