"""A prior for the rest of one call, whose many products would each factorise a part."""

import functools

from .._core.algebra import Sum
from .._core.dense import Dense
from .._core.general import densified
from .._core.inverse import Inverse
from .._core.operator import Operator
from .._numerics import dense, effort, sizes


def at_hand(prior: Operator) -> Operator:
    """A precision with its factor, and each small intrinsic field as its entries."""
    if isinstance(prior, Inverse):
        return prior.factorised()
    if not _holds_a_small_field(prior):
        return prior
    return effort.once((prior, at_hand), lambda: with_fields_formed(prior))


def _is_a_small_field(cov: Operator) -> bool:
    return cov._on_a_subspace and sizes.is_small(cov.shape[0])


def _holds_a_small_field(cov: Operator) -> bool:
    return _is_a_small_field(cov) or any(map(_holds_a_small_field, cov.children()))


@functools.singledispatch
def with_fields_formed(cov: Operator) -> Operator:
    small = _is_a_small_field(cov)
    return Dense(dense.symmetrize(densified(cov)), True) if small else cov


@with_fields_formed.register
def _(cov: Sum) -> Operator:
    left, right = map(with_fields_formed, (cov.left, cov.right))
    return cov.replace(left=left, right=right)
