"""How the other structures become one sparse matrix, or one sparse precision."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import rules
from .._core.algebra import Sum, add, guarded
from .._core.diagonal import Diagonal
from .._core.factor import Vector
from .._core.inverse import Inverse
from .._core.operator import Operator
from .._core.refusal import PRECISION, SINGULAR, about, require
from .._core.restriction import Masked
from .._core.rows import Rows
from .._core.trend import Grading, Orthonormal
from .._gaussian.evidence import Evidence, Update
from .._gaussian.laplace_excess import absorptions
from .._numerics import sizes
from .._numerics.dense import matmul
from .._numerics.roundoff import positive_or_one
from .block_diag import BlockDiag
from .block_diag.batches import each
from .block_tridiag import BlockTriDiag
from .grid import Grid
from .grid.operator import MostlyRead, Uneven
from .kronecker import Kronecker
from .kronecker.sums import Separable
from .sparse.field import Field, as_field, from_precision, with_few_constraints
from .sparse.flatten import as_one_matrix
from .sparse.latent import as_mapped, latent_update
from .sparse.operator import Entries, Sparse, as_sparse, assembled, at_most
from .sparse.pattern import kronecker
from .sparse.readout import holds_sparse
from .sparse.selected import Pairs, inverse_pairs
from .sparse.widening import absorb

# Matrices


@as_sparse.register
def _(operator: BlockDiag, most: int) -> Sparse:
    batches = each(lambda B: as_sparse(B, most), operator.batches)
    at_most(sum(batch.values.size for batch in batches), most)
    corners = zip(
        batches, operator.rows.starts(), operator.columns.starts(), strict=True
    )
    places = [
        (top[:, None] + B.pattern.rows, left[:, None] + B.pattern.cols)
        for B, top, left in corners
    ]
    rows, cols = (np.concatenate(side, None) for side in zip(*places, strict=True))
    values = jnp.concatenate([batch.values.ravel() for batch in batches])
    return assembled(operator.shape, rows, cols, values, operator.symmetric)


@as_sparse.register
def _(operator: Kronecker, most: int) -> Sparse:
    def product(a: Sparse, b: Sparse) -> Sparse:
        at_most(len(a.pattern) * len(b.pattern), most)
        terms = jnp.outer(a.values, b.values).ravel()
        entries = Entries.summed(*kronecker(a.pattern, b.pattern), terms)
        return Sparse(entries, mirrored=a.mirrored and b.mirrored)

    return functools.reduce(product, (as_sparse(F, most) for F in operator.factors))


@as_sparse.register
def _(operator: Separable, most: int) -> Sparse:
    terms = (as_sparse(term, most) for term in operator.terms)
    return as_sparse(functools.reduce(add, terms), most)


@as_sparse.register
def _(operator: BlockTriDiag, most: int) -> Sparse:
    at_most(3 * operator.blocks.size, most)
    step, i, j = np.indices(operator.blocks.shape)
    down, across = (step * operator.block_size + index for index in (i, j))
    rows = np.concatenate([down, down[1:], across[:-1]], None)
    cols = np.concatenate([across, across[:-1], down[1:]], None)
    values = jnp.concatenate([operator.blocks, operator.below, operator.below]).ravel()
    return assembled(operator.shape, rows, cols, values)


@rules.inverse_pairs.register(Inverse, priority=-1)
def _inverse_pairs(cov: Inverse, pairs: Pairs) -> Vector | None:
    """Where a sparse factor has no more fill than the structure's own."""
    part = cov.free_precision()
    graph = isinstance(part, Separable | MostlyRead) and _suits_a_graph(part, False)
    if sizes.is_small_graph(len(pairs[0])):
        return None
    matrix = (
        as_one_matrix(part)
        if graph or isinstance(part, BlockDiag | BlockTriDiag)
        else None
    )
    return matrix and inverse_pairs(Inverse(matrix, None, None, cov.declared), pairs)


# Precisions


def _joined(whole: BlockDiag, fields: Sequence[Field]) -> Field:
    layout = whole.rows

    def flags(stacks: list[Array | None], fill: bool) -> Array | None:
        if all(stack is None for stack in stacks):
            return None
        shapes = zip(stacks, layout.counts, layout.sizes, strict=True)
        return layout.join([jnp.full(s, fill) if x is None else x for x, *s in shapes])

    anchors = [
        (start[:, None] + field.anchors).ravel().astype(jnp.int32)
        for start, field in zip(layout.starts(), fields, strict=True)
    ]
    return Field(
        whole.holding([field.held for field in fields]),
        flags([field.free for field in fields], True),
        jnp.hstack([layout.spread(i, field.basis) for i, field in enumerate(fields)]),
        jnp.concatenate(anchors),
        jnp.concatenate([field.stiffness.ravel() for field in fields]),
        flags([field.absent for field in fields], False),
        any(field.doubtful for field in fields),
    )


@as_field.register
def _(cov: BlockDiag, most: int) -> Field:
    if not cov.square_blocks:
        return as_field.dispatch(Operator)(cov, most)
    fields = each(lambda B: as_field(B, most), cov.batches)
    with_few_constraints(
        cov.shape[0], sum(field.anchors.size for field in fields), most
    )
    return _joined(cov, fields)


@as_mapped.register
def _(prior: Sum, most: int) -> tuple[Sparse | None, Operator]:
    """Independent fields side by side, and the map that adds them up."""

    def terms(cov: Operator) -> list[Operator]:
        return [*terms(cov.left), *terms(cov.right)] if isinstance(cov, Sum) else [cov]

    parts, n = terms(prior), prior.shape[0]
    if not holds_sparse(prior) or sizes.fits_in_reserve(n, n):
        return None, prior
    places = np.arange(len(parts) * n)
    ones = jnp.ones(len(places), prior.dtype)
    return assembled((n, len(places)), places % n, places, ones), BlockDiag(
        *parts
    ).promised()


@from_precision.register
def _(precision: BlockDiag, most: int) -> Field:
    if not precision.square_blocks:
        return Field.of(precision)
    return _joined(
        precision, each(lambda B: from_precision(B, most), precision.batches)
    )


@as_field.register
def _(cov: Kronecker, most: int) -> Field:
    if not cov.square_factors:
        return as_field.dispatch(Operator)(cov, most)
    fields = (as_field(factor, most) for factor in cov.factors)
    return functools.reduce(lambda a, b: _product(a, b, most), fields)


def _product(a: Field, b: Field, most: int) -> Field:
    """A constraint on one factor holds at each place along the other."""

    def proper(field: Field) -> Operator:
        if field.absent is None:
            return field.held
        with about(PRECISION):
            return guarded(field.held, require(~field.absent, SINGULAR))

    doubtful = a.doubtful or b.doubtful
    if a.free is None and b.free is None and not (a.count or b.count):
        return Field.of(Kronecker(proper(a), proper(b)), doubtful=doubtful)
    (p, k), (q, r), dtype = a.basis.shape, b.basis.shape, a.held.dtype
    with_few_constraints(p * q, k * q + (p - k) * r, most)
    loose = (
        as_sparse(proper(x), most).plus_diagonal(-x.springs() * x.flags())
        for x in (a, b)
    )
    matrix = as_sparse(Kronecker(*loose), most)
    basis, anchors = [jnp.zeros((p * q, 0), dtype)], [jnp.zeros(0, jnp.int32)]
    # A constraint on pins alone would be singular, so it holds its anchor at zero.
    idle = [jnp.zeros(0, bool)]
    if k:
        idle.append(jnp.tile(~b.flags(), k))
        basis.append(jnp.kron(a.basis, jnp.eye(q, dtype=dtype)))
        anchors.append((a.anchors[:, None] * q + jnp.arange(q)).ravel())
    if r:
        others = jnp.flatnonzero(Rows(p, a.anchors).others().flags(), size=p - k)
        apart = ~a.flags() & jnp.all(a.basis == 0, axis=1)
        idle.append(jnp.repeat(apart[others], r))
        basis.append(jnp.kron(_complement(a.basis, others), b.basis))
        anchors.append((others[:, None] * q + b.anchors).ravel())
    held = Rows(p * q, jnp.concatenate(anchors).astype(jnp.int32))
    stiffness = positive_or_one(held.take(matrix.diagonal()))
    free = jnp.outer(a.flags(), b.flags()).ravel()
    free |= held.spread(jnp.concatenate(idle).astype(jnp.int32)) > 0
    matrix = matrix.plus_diagonal(held.spread(stiffness)).masked(
        Rows(p * q, None, free)
    )
    return Field(
        matrix, free, jnp.hstack(basis), held.indices(), stiffness, None, doubtful
    )


def _complement(basis: Array, others: Array) -> Array:
    """Orthonormal columns across `basis`, from the axes that hold no anchor."""
    axes = (jnp.arange(len(basis))[:, None] == others).astype(basis.dtype)
    if not basis.shape[1]:
        return axes
    columns = axes - matmul(basis, basis[others].T)
    grading = Grading.of_some(columns, jnp.ones(len(others), bool))
    return Orthonormal.of(columns, grading)(columns)


absorptions.register(BlockDiag)(absorb)


# Grids, whose own methods are exact only for equal noise and few gaps


def _graphs_in(operator: Operator) -> list[Operator]:
    if isinstance(operator, Sparse | BlockTriDiag):
        return [operator]
    return [graph for child in operator.children() for graph in _graphs_in(child)]


def _suits_a_graph(grid: Operator, even: bool, mask: Rows | None = None) -> bool:
    """Whether its own method would iterate, or make a long sparse side dense."""
    sides = [graph.shape[0] for graph in _graphs_in(grid)]
    if sides and not sizes.is_quick_to_check(max(sides)):
        return True
    gaps = 0 if mask is None or mask.keep is None else mask.most_gaps
    exact = even and gaps is not None and sizes.has_few_gaps(gaps)
    return bool(sides) and not exact and sizes.is_direct_grid(grid.shape[0])


@rules.flattenings.register(Separable | MostlyRead | Uneven)
def _flatten_a_grid(grid: Operator, _: None) -> Operator | None:
    return (
        as_one_matrix(grid) if _suits_a_graph(grid, type(grid) is not Uneven) else None
    )


@rules.flattenings.register(Masked)
def _flatten_a_grid_with_gaps(part: Masked, _: None) -> Operator | None:
    grid, kept = part.parent, part.mask.most_kept
    few = kept is not None and sizes.is_few(kept, part.shape[0])
    if few or not isinstance(grid, Grid | Uneven):
        return None
    suits = _suits_a_graph(grid, isinstance(grid, Grid), part.mask)
    return as_one_matrix(part) if suits else None


@rules.updates.register(Kronecker, priority=11)
def _update_a_grid(prior: Kronecker, evidence: Evidence) -> Update | None:
    data = evidence.by_variable()
    if data is None:
        return None
    even = data.noise is None or (
        isinstance(data.noise, Diagonal) and data.noise.uniform
    )
    suits = _suits_a_graph(prior, even, data.mask)
    return latent_update(prior, evidence) if suits else None
