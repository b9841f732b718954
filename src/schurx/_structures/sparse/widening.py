"""Negative weights on a field go into the entries of its one sparse precision."""

from ..._core.operator import Operator
from ..._gaussian.laplace_excess import Absorbed, Excess, absorptions
from .field import as_field
from .flatten import if_sparse, worthwhile
from .operator import as_sparse
from .readout import is_a_field
from .zero_sum import Intrinsic


def absorb(cov: Operator, excess: Excess) -> Absorbed | None:
    def flat() -> Operator:
        most = worthwhile(cov.shape[0])
        field = as_field(cov, most)
        return field.cov(as_sparse(field.held, most))

    whole = if_sparse(flat) if is_a_field(cov) else None
    return whole and absorptions(whole, excess)


absorptions.register(Intrinsic)(absorb)
