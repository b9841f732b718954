"""The lazy covariance after an update in covariance or square-root form."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._core import general, rules
from .._core.algebra import guarded
from .._core.dense import Dense, is_dense
from .._core.factor import Columns, Factor, Need, Scalar, Vector, without_jitter
from .._core.general import densified, factor_of, verdict
from .._core.inverse import Inverse, InverseFactor
from .._core.operator import Operator
from .._core.picker import Picker
from .._core.refusal import Guard, about, as_guard, guard_of, is_within_limit, passes
from .._core.restriction import masked
from .._core.rows import Rows, in_whole
from .._core.square_root_factor import SquareRootFactor
from .._core.stored import Stored
from .._numerics import effort, sizes
from .._numerics.batching import rarely
from .._numerics.effort import Effort
from .at_hand import at_hand
from .covariance_form import CovarianceForm, innovation_cov
from .data_factor import data_factor, source_of, stored_for
from .evidence import Evidence, Update
from .precision_form import informed, noise_weight, stiffened
from .square_root_form import SquareRootForm
from .tall import without_surplus


def update_in_covariance_form(
    prior: Operator, evidence: Evidence, kind: "type[Posterior] | None" = None
) -> Update:
    """The general update, at the cost of factorising the covariance S of the data."""

    factors: list[Factor] = []

    def posterior() -> tuple[Vector, Operator]:
        start, form = _solved(prior, evidence, None)
        factors.append(form.factor)
        data = form.evidence
        shift, weights = form.shift(data.residual[:, None])
        magnitude, misfit = form.innovation.magnitude(), form.misfit(weights[:, 0])
        valid = data.verify_fit(form.factor, weights[:, 0], magnitude, misfit)
        valid = jnp.asarray(valid * guard_of(weights), prior.dtype)
        model, every = evidence.without_data(), Rows(prior.shape[0])
        stored = stored_for(form.factor, prior, model)
        cov = (kind or Posterior)(prior, model, every, valid, stored)
        return valid * (start + shift[:, 0]), cov

    def log_evidence() -> Scalar:
        if factors and effort.assumes():
            return evidence.log_density(without_jitter(factors[0]))
        data, log_remainder = without_surplus(prior, evidence)
        factor = data_factor(at_hand(prior), data, Need.DEFINITE)
        return data.log_density(factor) + (log_remainder() if log_remainder else 0)

    return Update(posterior, log_evidence)


def _solved(
    prior: Operator, evidence: Evidence, stored: Stored | None
) -> tuple[Vector | float, CovarianceForm]:
    """The form that this attempt works in, and a shift that it has already made."""
    start: Vector | float = 0.0
    source = None if stored is None else source_of(prior, evidence)
    if stored is None:
        evidence = without_surplus(prior, evidence).evidence
    if isinstance(prior, Inverse) and effort.reached(Effort.CAREFUL) and stored is None:
        # A precision may be singular until it has taken part of the readings.
        prior, moved, evidence = stiffened(prior, evidence)
        prior, pull = prior.factorised(), moved.matmul(evidence.residual[:, None])
        start = prior.matmul(evidence.design.transpose().matmul(pull))[:, 0]
        evidence = evidence.after(start)
    else:
        prior = at_hand(prior)
    if stored is None:
        factor = data_factor(prior, evidence, Need.SEMIDEFINITE)
    else:
        factor = stored.restore(
            source, lambda: densified(innovation_cov(prior, evidence))
        )
    kind = SquareRootForm if isinstance(factor, SquareRootFactor) else CovarianceForm
    return start, kind(prior, evidence, factor)  # type: ignore[arg-type]


class Posterior(Operator):
    """The covariance of the `kept` variables of `prior`, given evidence of this design.

    It holds what it was made from, so a careful attempt can start again from there.
    """

    prior: Operator
    model: Evidence
    """With no data in it."""
    kept: Rows
    valid: Scalar
    innovation: Stored | None
    """The factor of S, unless that is as quick to make again."""
    complete: bool = eqx.field(static=True, default=True)
    """Whether `kept` leaves out only variables that were read exactly."""
    room: int = eqx.field(static=True, default=0)
    """If set, how many rows there are to be once the next readings have joined."""
    _plain = True

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.kept), len(self.kept)

    @property
    def dtype(self) -> np.dtype:
        return self.prior.dtype

    @property
    def semidefinite(self) -> bool:
        return True

    def form(self) -> CovarianceForm:
        return effort.once(
            (self,), lambda: _solved(self.prior, self.model, self.innovation)[1]
        )

    def _is_proper(self) -> bool:
        """Whether it is `form()` that gives its entries."""
        return True

    def _with_room(self, design: Operator) -> Operator | None:
        old, (m, n), new = self.model, self.model.design.shape, design.shape[0]
        keep = old.mask.keep
        spare = 0 if keep is None else int(np.argmax(keep))
        room = sizes.room_for(m - spare + new, m, n)
        if old.rows is not None and isinstance(design, Picker):
            room = min(room, n)
            fits = m - spare + new <= n
        else:
            fits = isinstance(old.design, Dense) and isinstance(design, Dense)
        # Spare rows must not look like more readings than a structure takes densely.
        plain = self.prior._draws_densely() or sizes.is_few(room, n)
        return self.replace(room=room) if fits and plain and 0 < new < room else None

    def guard(self) -> Scalar:
        return as_guard(self.valid)

    def _guarded(self, valid: Guard) -> Operator:
        return self.replace(valid=self.valid * valid)

    def transpose(self) -> Operator:
        return self

    def matmul(self, x: Columns) -> Columns:
        return self.guard() * self.kept.take(self.form().matmul(self.kept.spread(x)))

    def diagonal(self) -> Vector:
        with about("covariance"):
            return self.guard() * self.form().variances(self.kept)

    def magnitude(self) -> Vector:
        return self.form().magnitude(self.kept)

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        down = rows.within(self.kept)
        across = down if rows is columns else columns.within(self.kept)
        return self.guard() * self.form().block(down, across)

    def _pairs(self, rows: Array, columns: Array) -> Vector:
        def by_blocks() -> Vector:
            return Operator._pairs(self, rows, columns)

        (m, n), independent = self.model.design.shape, self.model.variances is not None
        many = len(rows) > m and not sizes.is_small_graph(min(len(rows), n))
        if not (many and independent and is_within_limit((2 * m, n), self.dtype)):
            return by_blocks()
        found, clear = self.form().pairs(self.kept.at(rows), self.kept.at(columns))
        return rarely(~clear, by_blocks, lambda: self.guard() * found)

    def submatrix(self, rows: Rows, columns: Rows) -> Operator | None:
        if rows is not columns:
            return None
        return self.replace(kept=rows.within(self.kept), complete=False)

    def verify(self, need: Need, rows: Rows) -> Guard:
        def semidefinite() -> Array:
            if sizes.is_tiny(len(rows)) or is_dense(self.prior):
                return general.block_is_semidefinite(self, rows)
            return passes(lambda: self._verify_prior(need, rows))

        return self.guard() * verdict(need, True, semidefinite)

    def _verify_prior(self, need: Need, rows: Rows) -> Guard:
        return general.verified(self.prior, need, in_whole(rows, self.kept))

    def _draws_densely(self) -> bool:
        """Whether its own entries cost less than a draw of the whole prior."""
        (m, n), count = self.model.design.shape, len(self.kept)
        few = sizes.is_small(count) and sizes.is_narrow(count, n) and sizes.is_few(m, n)
        return count < n and (few or self.prior._draws_densely())

    def root(self) -> Operator | None:
        return rules.posterior_roots(self.prior, self)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        if self._draws_densely():
            return general.settled_root(self).draw(key, count)
        return self.guard() * self.kept.take(self.form().draw(key, count))

    def inverse(self) -> Operator | None:
        prior, model = self.prior, self.model
        if (
            not isinstance(prior, Inverse)
            or model.noise is None
            or self.kept.index is not None
        ):
            return None
        total = informed(prior.inverse(), model.design, noise_weight(model))
        return guarded(total, self.guard())

    def _uses_prior_factor(self) -> bool:
        """Whether the precision is `K⁻¹ + Hᵀ R⁻¹ H`, and that is the cheaper form."""
        dropped = self.kept.index is not None
        regular = (
            self.model.rows is not None if dropped else self.model.noise is not None
        )
        cheaper = not (is_dense(self.prior) or sizes.is_small(len(self.kept)))
        return self.complete and regular and cheaper

    def factor(self, need: Need) -> Factor:
        precision = None if need.allows_jitter else self.inverse()
        if precision is not None:
            return InverseFactor(precision, False)
        # The prior may be singular where the posterior is not.
        if not self._uses_prior_factor() or general.turns_dense(self):
            return super().factor(need)
        return PosteriorFactor(self, factor_of(self.prior, Need.DEFINITE))

    def plan(self) -> str:
        data = innovation_cov(self.prior, self.model).plan()
        lazy = (
            f"lazy: products, variances and draws use the factor of the data ({data})"
        )
        if self._uses_prior_factor():
            return f"{lazy}; solves use the prior's ({self.prior.plan()})"
        return f"{lazy}; solves are a {super().plan()}"

    def _subtracts(self) -> bool:
        return True

    def _has_cheap_diagonal(self) -> bool:
        return False


class PosteriorFactor(Factor):
    """The posterior precision is `(K⁻¹ + Hᵀ R⁻¹ H)[kept, kept]`."""

    cov: Posterior
    prior: Factor

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.cov.in_structure()

    def _noisy(self) -> Evidence | None:
        """The readings of the variables that are kept."""
        model, kept = self.cov.model, self.cov.kept
        if model.noise is None or kept.index is None:
            return model.noise and model
        assert model.rows is not None
        still = Rows(
            len(model.mask), None, model.rows.listed().take(kept.mask().flags())
        )
        return model.replace(mask=model.mask.keeping(still))

    def solve(self, rhs: Columns) -> Columns:
        kept, noisy = self.cov.kept, self._noisy()
        field = kept.spread(rhs)
        solved = self.prior.solve(field)
        if noisy is not None:
            weighted = noise_weight(noisy).matmul(noisy.design.matmul(field))
            solved += noisy.design.transpose().matmul(weighted)
        return self.cov.guard() * kept.take(solved)

    def logdet(self) -> Scalar:
        noisy = self._noisy()
        logdet = self.prior.logdet() - without_jitter(self.cov.form().factor).logdet()
        if noisy is not None and noisy.noise is not None:
            logdet += factor_of(masked(noisy.noise, noisy.mask), Need.DEFINITE).logdet()
        return self.cov.guard() * logdet
