"""The index arrays that drive a factorisation, worked out once for a pattern.

Nodes are renumbered into slots: batch by batch, front by front, with spare slots
where a front is narrower than its batch. A front owns a panel of shape
`(width, width + reach)`: its rows of the upper Cholesky factor, pivots first and
then boundary. All panels lie end to end in one flat array, the store, which ends
in a row of scrap.
"""

import equinox as eqx
import numpy as np
from jaxtyping import Int

from .batching import batch_fronts
from .tree import Fronts, Indices, find_fronts, sum_to_root

# The most memory that one factorisation may need, counted in float64.
MEMORY_LIMIT = 16 * 2**30


class Batch(eqx.Module):
    """Fronts of one padded shape, eliminated together.

    Entry (j, i) of front f's Schur complement, j <= i, lies in the store at
    `row_start[f, j] + columns[run_start[f, j] + i]`. Rows with the same owner share
    one run of `columns`, so the plan is far smaller than the complements.
    """

    boundary: Int[np.ndarray, "count reach"]  # slots, ascending; padded with the last
    row_start: Int[np.ndarray, "count reach"]
    run_start: Int[np.ndarray, "count reach"]
    width: int = eqx.field(static=True)
    first_slot: int = eqx.field(static=True)
    first_entry: int = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the stacked panels."""
        count, reach = self.boundary.shape
        return count, self.width, self.width + reach


class Plan(eqx.Module):
    """All that a numeric factorisation needs to know of a pattern."""

    batches: tuple[Batch, ...]
    columns: Indices
    slot: Int[np.ndarray, " n"]
    diagonal: Int[np.ndarray, " n"]  # each node's pivot in the store
    spare: Indices  # the pivots of spare slots in the store
    position: Int[np.ndarray, " nnz"]  # each matrix entry in the store
    rows: Int[np.ndarray, " nnz"]
    cols: Int[np.ndarray, " nnz"]
    degree: Int[np.ndarray, " n"]
    slots: int = eqx.field(static=True)
    entries: int = eqx.field(static=True)


def analyse(n: int, rows: Indices, cols: Indices) -> Plan:
    """Plan the factorisation of n×n symmetric matrices with entries at (rows, cols).

    Raises `ValueError`, before anything of the factor's size is built, if the
    factorisation would need more than `MEMORY_LIMIT`.
    """
    keys = np.minimum(rows, cols).astype(int) * n + np.maximum(rows, cols)
    low, high = np.divmod(_distinct(keys[rows != cols]), n)
    fronts = find_fronts(n, low, high)
    batches = batch_fronts(fronts)
    layout = _Layout(fronts, batches)
    layout.find_boundaries(low, high)
    columns, row_start, run_start = layout.update_targets()

    def pad(members: Indices, values: Indices, fill: int) -> Indices:
        step = np.arange(layout.reach[members[0]])
        real = step < fronts.reach[members, None]
        padded = np.full(real.shape, fill, np.int32)
        padded[real] = values[(layout.first_key[members, None] + step)[real]]
        return padded

    boundary = layout.keys % layout.slots
    every = np.arange(layout.slots - 1)
    pivots = layout.position(every, every)
    indices = {
        "columns": columns,
        "slot": layout.slot,
        "diagonal": pivots[layout.slot],
        "spare": np.delete(pivots, layout.slot),
        "position": layout.position(layout.slot[rows], layout.slot[cols]),
        "rows": rows,
        "cols": cols,
        "degree": np.bincount(np.append(low, high), minlength=n),
    }
    return Plan(
        batches=tuple(
            Batch(
                boundary=pad(members, boundary, layout.slots - 1),
                row_start=pad(members, row_start, 0),
                run_start=pad(members, run_start, 0),
                width=int(layout.width[members[0]]),
                first_slot=int(layout.first_slot[members[0]]),
                first_entry=int(layout.first_entry[members[0]]),
            )
            for members in batches
        ),
        slots=layout.slots,
        entries=layout.entries,
        **{name: np.asarray(array, np.int32) for name, array in indices.items()},
    )


def _distinct(keys: Indices) -> Indices:
    # Several times faster than `np.unique`, which hashes first.
    keys = np.sort(keys)
    return keys[np.diff(keys, prepend=-1) > 0]


def _starts(sizes: Indices) -> Indices:
    return np.cumsum(sizes) - sizes


def _check_memory(n: int, entries: int, largest_update: int) -> None:
    # The store and the factor, and one batch of complements with their indices.
    needed = 16 * entries + 20 * largest_update
    if needed > MEMORY_LIMIT:
        raise ValueError(
            f"Factorising this graph of {n:,} nodes would need about "
            f"{needed / 2**30:.4g} GiB ({entries:,} entries after fill), over the "
            f"limit of {MEMORY_LIMIT / 2**30:g} GiB. Wrap the matrix in `Iterative` "
            "to solve without a factorisation."
        )


class _Layout:
    """Where each front lies among the slots and in the store."""

    def __init__(self, fronts: Fronts, batches: list[Indices]):
        self.fronts = fronts
        order = np.concatenate(batches)
        place = np.argsort(order)
        counts = np.array([len(members) for members in batches])
        widths = np.array([fronts.width[members].max() for members in batches])
        reaches = np.array([fronts.reach[members].max() for members in batches])
        width, reach = np.repeat(widths, counts), np.repeat(reaches, counts)
        self.entries = int(width @ (width + reach) + reach.max())
        _check_memory(len(fronts.of_node), self.entries, (counts * reaches**2).max())

        self.width, self.reach = width[place], reach[place]
        self.first_slot = _starts(width)[place]
        self.first_entry = _starts(width * (width + reach))[place]
        self.owner = np.repeat(order, width)
        # One more slot, which stays zero, is the target of padded boundaries.
        self.slots = len(self.owner) + 1
        nodes = np.argsort(fronts.of_node, kind="stable")
        shift = np.repeat(self.first_slot - _starts(fronts.width), fronts.width)
        self.slot = np.empty_like(nodes)
        self.slot[nodes] = np.arange(len(nodes)) + shift

    def find_boundaries(self, low: Indices, high: Indices) -> None:
        """Set `keys`: `front * slots + slot` for every boundary node, ascending.

        A boundary is the later neighbours of a front's own nodes, together with what
        its children's boundaries hand up.
        """
        parent, slots = self.fronts.parent, self.slots
        count = len(parent)
        depth = sum_to_root(np.where(parent < 0, count, parent), np.ones(count, int))
        a, b = self.slot[low], self.slot[high]
        edge_front, edge_slot = self.owner[np.minimum(a, b)], np.maximum(a, b)
        edge_depth = depth[edge_front]
        found = []
        front = slot = np.empty(0, int)
        for level in range(depth.max(), 0, -1):
            here = edge_depth == level
            front = np.append(parent[front], edge_front[here])
            slot = np.append(slot, edge_slot[here])
            found.append(_distinct((front * slots + slot)[self.owner[slot] != front]))
            front, slot = np.divmod(found[-1], slots)
        self.keys = np.sort(np.concatenate(found))
        self.first_key = _starts(self.fronts.reach)

    def row_start(self, slot: Indices) -> Indices:
        front = self.owner[slot]
        length = self.width[front] + self.reach[front]
        return self.first_entry[front] + (slot - self.first_slot[front]) * length

    def column(self, front: Indices, slot: Indices) -> Indices:
        """The column that holds `slot` in the panel of `front`."""
        column = slot - self.first_slot[front]
        beyond = column >= self.width[front]
        front = front[beyond]
        key = np.searchsorted(self.keys, front * self.slots + slot[beyond])
        column[beyond] = self.width[front] + key - self.first_key[front]
        return column

    def position(self, a: Indices, b: Indices) -> Indices:
        """Where the entry between two slots lies in the store."""
        low, high = np.minimum(a, b), np.maximum(a, b)
        return self.row_start(low) + self.column(self.owner[low], high)

    def update_targets(self) -> tuple[Indices, Indices, Indices]:
        """`columns`, then `row_start` and `run_start` of each key: see `Batch`."""
        front, slot = np.divmod(self.keys, self.slots)
        owner = self.owner[slot]
        opens = (np.diff(front, prepend=-1) != 0) | (np.diff(owner, prepend=-1) != 0)
        heads = np.flatnonzero(opens)
        skipped = heads - self.first_key[front[heads]]
        lengths = self.fronts.reach[front[heads]] - skipped
        starts = _starts(lengths)
        source = np.arange(lengths.sum()) + np.repeat(heads - starts, lengths)
        columns = self.column(np.repeat(owner[heads], lengths), slot[source])
        # Every read of a padded run stays in bounds.
        margin = np.zeros(self.reach.max(), int)
        run_start = len(margin) + (starts - skipped)[np.cumsum(opens) - 1]
        return (
            np.concatenate([margin, columns, margin]),
            self.row_start(slot),
            run_start,
        )
