"""The rules for a pair of different structures."""

import jax
import jax.numpy as jnp

from .._core import rules
from .._core.algebra import scale
from .._core.diagonal import Diagonal
from .._core.general import densified
from .._core.operator import Operator
from .._core.products import congruence
from .._numerics import dense
from .._numerics.dense import stacked_matmul as times
from .block_diag import BlockDiag
from .block_diag.batches import each
from .block_diag.combine import Batches, blocks_of, square_blocks_of, transform_blocks
from .block_diag.layout import Layout
from .block_tridiag import BlockTriDiag
from .kronecker import Kronecker
from .state_space.model import by_step


@blocks_of.register
def _(operator: Kronecker, layout: Layout) -> Batches | None:
    first, *rest = operator.factors
    if not isinstance(first, Diagonal) or layout.runs != ((0, first.size),) or not rest:
        return None
    block = rest[0] if len(rest) == 1 else Kronecker(*rest)
    return each(lambda value: scale(block, value), [first.diagonal()])


rules.congruences.register(Kronecker, BlockDiag)(transform_blocks)


@rules.congruences.register(Kronecker, Operator, priority=-1)
def _transform_by_copies(transform: Kronecker, cov: Operator) -> Operator | None:
    """`I ⊗ H` is the same map on each block."""
    count = transform.sides[0]
    blocks = blocks_of(transform, Layout(((0, count),), (transform.shape[0] // count,)))
    if blocks is None:
        return None
    copies = BlockDiag(jnp.zeros((count, 0, 0), transform.dtype)).holding(blocks)
    return congruence(copies, cov) if square_blocks_of(cov, copies.columns) else None


def _layout(chain: BlockTriDiag) -> Layout:
    return Layout(((0, chain.length),), (chain.block_size,))


@rules.sums.register(BlockTriDiag, Operator, priority=-1)
def _add_blocks(a: BlockTriDiag, b: Operator) -> Operator | None:
    blocks = square_blocks_of(b, _layout(a))
    if blocks is None:
        return None
    (added,) = each(densified, blocks)
    return a.replace(blocks=a.blocks + added)


@rules.congruences.register(Operator, BlockTriDiag, priority=1)
def _transform_a_chain(transform: Operator, cov: BlockTriDiag) -> Operator | None:
    pulled = blocks_of(transform.transpose(), _layout(cov))
    if pulled is None:
        return None
    (right,) = each(densified, pulled)
    return cov.replace(
        blocks=jax.vmap(dense.symmetrize)(times(right.mT, times(cov.blocks, right))),
        below=times(right[1:].mT, times(cov.below, right[:-1])),
    )


@by_step.register
def _(operator: BlockDiag, steps: int) -> jax.Array | None:
    if operator.runs != ((0, steps),):
        return None
    return each(densified, operator.batches)[0]


@by_step.register
def _(operator: Kronecker, steps: int) -> jax.Array | None:
    first, *rest = operator.factors
    if not isinstance(first, Diagonal) or first.size != steps or not rest:
        return None
    return jnp.reshape(first.values, (-1, 1, 1)) * densified(Kronecker(*rest))
