"""Negative weights on a field go into the entries of its one sparse precision."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from ..._core.inverse import Inverse
from ..._core.operator import Operator
from ..._gaussian.laplace_excess import Absorbed, Excess, absorptions
from .field import as_field
from .flatten import if_sparse, worthwhile
from .indexing import opaque
from .operator import Sparse, as_sparse, assembled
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


@absorptions.register(Inverse, priority=10)
def _keep_to_the_pattern(cov: Inverse, excess: Excess) -> Absorbed | None:
    """The update linked no pinned variable of a flat block to any other.

    So an entry for a variable with no links becomes a row of its own.
    """
    precision, design = cov.precision, excess.design
    if not (isinstance(precision, Sparse) and isinstance(design, Sparse)):
        return None
    (m, n), rows, cols = design.shape, design.pattern.rows, design.pattern.cols
    apart = precision.pattern.alone[cols] & ~design.pattern.alone[rows]
    if not apart.any():
        return None
    own = np.where(apart, m + np.cumsum(apart) - 1, rows)
    split = assembled((m + int(apart.sum()), n), own, cols, design.values)
    amounts = jnp.concatenate([excess.amounts, excess.amounts[opaque(rows[apart])]])
    return absorptions(cov, dataclasses.replace(excess, design=split, amounts=amounts))
