"""The factor of `S = H K Hᵀ + R`: how it is made, and how a posterior keeps it."""

from .._core import general
from .._core.dense import Dense, is_dense
from .._core.dense_factor import CholeskyFactor
from .._core.factor import Factor, Need
from .._core.general import densified, factor_of
from .._core.inverse import Inverse
from .._core.operator import Operator
from .._core.refusal import about
from .._core.restriction import principal
from .._core.square_root_factor import SquareRootFactor
from .._core.stored import Stored
from .._numerics import effort, sizes
from .covariance_form import innovation_cov
from .evidence import Evidence
from .extension import extended


def data_factor(prior: Operator, evidence: Evidence, need: Need) -> Factor:
    """The factor of S."""
    innovation = innovation_cov(prior, evidence)
    small = sizes.is_small(innovation.shape[0]) and general.is_refinable(innovation)

    def afresh() -> CholeskyFactor:  # The parts have been verified already.
        doubtful = small and effort.is_provisional(innovation.dtype, True)
        matrix, magnitude = densified(innovation), innovation.magnitude()
        return CholeskyFactor.of(matrix, magnitude, need, doubtful)

    with about("covariance"):
        if small and effort.is_careful() and not innovation._stored:
            return SquareRootFactor.of(innovation, need)
        if evidence.earlier is not None and need.allows_jitter:
            return extended(innovation, evidence, afresh)
        if innovation._stored or not (small or isinstance(innovation, Dense)):
            return factor_of(innovation, need)
        return afresh()


def stored_for(factor: Factor, prior: Operator, model: Evidence) -> Stored | None:
    """The factor of S as a posterior keeps it, unless it is as quick to make again."""
    m, n = model.design.shape
    # Forming S through a matrix is the dear part of a small filter's step.
    mapped = isinstance(model.design, Dense) and sizes.is_tiny(n)
    if sizes.is_tiny(m) and not (mapped and effort.assumes()):
        return None
    graded = innovation_cov(prior, model)._keeps_digits() or isinstance(prior, Inverse)
    return Stored.of(factor, source_of(prior, model), not graded)


def restored(stored: Stored, prior: Operator, model: Evidence) -> Factor:
    return stored.restore(
        source_of(prior, model), lambda: densified(innovation_cov(prior, model))
    )


def source_of(prior: Operator, evidence: Evidence) -> tuple:
    """The arrays that S is made from."""
    rows = evidence.rows
    read = (
        principal(prior, rows.listed())
        if rows is not None and is_dense(prior)
        else prior
    )
    return read, evidence.design, evidence.noise, evidence.mask
