"""The rules that work block by block."""

import functools
from collections.abc import Sequence

import jax

from ..._core import rules
from ..._core.algebra import add, guarded
from ..._core.diagonal import Diagonal
from ..._core.factor import Scalar, Vector
from ..._core.inverse import Inverse
from ..._core.operator import Operator
from ..._core.picker import Picker
from ..._core.products import congruence, multiply
from ..._core.refusal import guard_of
from ..._core.restriction import Masked
from ..._core.rows import Rows
from ..._gaussian.at_hand import with_fields_formed
from ..._gaussian.evidence import Evidence, Update
from ..._gaussian.update import update
from .batches import each, split_mask, summed
from .layout import Layout
from .operator import BlockDiag

Batches = Sequence[Operator]


@functools.singledispatch
def blocks_of(operator: Operator, layout: Layout) -> Batches | None:
    """The operator's blocks, if it is block diagonal with its rows in this layout."""
    return None


@blocks_of.register
def _(operator: BlockDiag, layout: Layout) -> Batches | None:
    return operator.batches if operator.rows == layout else None


@blocks_of.register
def _(operator: Diagonal, layout: Layout) -> Batches:
    def batch(values: jax.Array, size: int) -> Operator:
        values = values[:, 0] if operator.uniform else values
        return jax.vmap(lambda v: Diagonal(v, size, operator.declared))(values)

    return tuple(map(batch, layout.split(operator.diagonal()), layout.sizes))


@blocks_of.register
def _(operator: Inverse, layout: Layout) -> Batches | None:
    blocks = square_blocks_of(operator.precision, layout)
    if blocks is None or operator.free is not None:
        return None
    return each(lambda B: operator.replace(precision=B), blocks)


@blocks_of.register
def _(operator: Masked, layout: Layout) -> Batches | None:
    blocks = square_blocks_of(operator.parent, layout)
    masks = split_mask(operator.mask, layout)
    return blocks and each(
        lambda B, mask: Masked(B, mask, operator.fill), blocks, masks
    )


def square_blocks_of(operator: Operator, layout: Layout) -> Batches | None:
    blocks = blocks_of(operator, layout)
    square = blocks is not None and all(B.shape[0] == B.shape[1] for B in blocks)
    return blocks if square else None


@rules.sums.register(BlockDiag, Operator)
def _add(a: BlockDiag, b: Operator) -> Operator | None:
    blocks = blocks_of(b, a.rows)
    if blocks is None or tuple(B.shape[1] for B in blocks) != a.columns.sizes:
        return None
    return a.mapped(add, blocks)


@rules.products.register(BlockDiag, Operator)
def _multiply(a: BlockDiag, b: Operator) -> Operator | None:
    blocks = blocks_of(b, a.columns)
    return None if blocks is None else a.mapped(multiply, blocks)


@rules.congruences.register(BlockDiag, Operator)
def _transform(transform: BlockDiag, cov: Operator) -> Operator | None:
    blocks = square_blocks_of(cov, transform.columns)
    return None if blocks is None else transform.mapped(congruence, blocks)


@rules.congruences.register(Diagonal, BlockDiag)
def transform_blocks(transform: Operator, cov: BlockDiag) -> Operator | None:
    pulled = blocks_of(transform.transpose(), cov.rows) if cov.square_blocks else None
    if pulled is None:
        return None
    return cov.mapped(lambda B, J: congruence(J.transpose(), B), pulled)


def _split_evidence(evidence: Evidence, prior: BlockDiag) -> list[Evidence] | None:
    """The evidence on each block, if no reading and no noise spans two blocks."""
    evidence = evidence.by_variable() or evidence
    picked, layout = evidence.rows, prior.rows
    designs: Batches | None
    if picked is not None and picked.index is None:
        designs = [Picker(Rows(size), prior.dtype) for size in layout.sizes]
    else:
        pulled = blocks_of(evidence.design.transpose(), layout)
        designs = pulled and each(lambda H: H.transpose(), pulled)
    if designs is None:
        return None
    rows = Layout(layout.runs, tuple(H.shape[0] for H in designs))
    absent = [None] * len(designs)
    noises = (
        absent if evidence.noise is None else square_blocks_of(evidence.noise, rows)
    )
    if noises is None:
        return None
    masks = split_mask(evidence.mask, rows)
    data = rows.split(evidence.residual), rows.split(evidence.size)
    return list(map(Evidence, designs, *data, noises, masks))


@rules.updates.register(BlockDiag, priority=10)
def _update(prior: BlockDiag, evidence: Evidence) -> Update | None:
    parts = _split_evidence(evidence, prior) if prior.square_blocks else None
    if parts is None:
        return None

    def posterior() -> tuple[Vector, Operator]:
        found = each(lambda *block: update(*block).posterior(), prior.batches, parts)
        shifts, covs = zip(*found, strict=True)
        shift = prior.rows.join(shifts)
        valid = guard_of(shift)
        return valid * shift, guarded(prior.holding(covs), valid)

    def log_evidence() -> Scalar:
        return summed(
            each(lambda *block: update(*block).log_evidence(), prior.batches, parts)
        )

    return Update(posterior, log_evidence)


@rules.solve_traces.register(BlockDiag, Operator)
def _solve_trace(a: BlockDiag, b: Operator) -> Scalar | None:
    blocks = square_blocks_of(b, a.rows) if a.square_blocks else None
    return (
        None if blocks is None else summed(each(rules.solve_traces, a.batches, blocks))
    )


@rules.divergences.register(BlockDiag, Operator)
@rules.divergences.register(Operator, BlockDiag)
def _divergence(p: Operator, q: Operator) -> Scalar | None:
    layout = next(cov.rows for cov in (p, q) if isinstance(cov, BlockDiag))
    first, second = square_blocks_of(p, layout), square_blocks_of(q, layout)
    if first is None or second is None:
        return None
    return summed(each(rules.divergences, first, second))


@with_fields_formed.register
def _(cov: BlockDiag) -> Operator:
    return cov.mapped(with_fields_formed)
