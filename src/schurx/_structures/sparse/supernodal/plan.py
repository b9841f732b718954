"""The index arrays that drive a factorisation, worked out once for a pattern.

Panels are sorted by the side of their tiles, then by the round in which they go. Each
has a side's worth of slots for its nodes, and holds their rows of the upper Cholesky
factor. All tiles lie in one flat array, the store, which begins with some scrap.
"""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Int

from ..indexing import Indices
from .panels import Panels, costs_of, merged, ranges, split, starts
from .tree import Fronts, find_fronts, sum_to_root

# The most memory that one factorisation may need, counted in float64.
MEMORY_LIMIT = 16 * 2**30
# A step of a loop costs this many nanoseconds, and works on at most so many entries.
STEP_COST, STEP_ENTRIES = 20_000, 2**16
# The entries of the panels in one round.
ROUND_ENTRIES = 2**19


class Stage(eqx.Module):
    """Like tasks, sorted by round, that a loop takes `chunk` at a time."""

    bounds: Int[Any, " rounds+1"]
    chunk: int = eqx.field(static=True)


class Tiling(eqx.Module):
    """The panels whose tiles have one side. Its arrays end in a chunk of padding.

    Number the columns of the boundary tiles end to end. Entry (j, i) of a Schur
    complement, j ≤ i, lies in the store at `row_start[j] + runs[run_start[j] + i]`.
    Rows with one owner share a run, so the plan is far smaller than the complements.
    """

    pivots: Stage
    tiles: Stage
    pairs: Stage
    panel: Int[Any, " tiles"]
    boundary: Int[Any, "tiles side"]
    """Slots, padded with 0, which no node has."""
    row_start: Int[Any, "tiles side"]
    run_start: Int[Any, "tiles side"]
    runs: Int[Any, "_ side"]
    previous: Int[Any, " tiles"] | None
    """The tile with the same columns in the front's previous panel, or −1."""
    earlier: Int[Any, " pairs"]
    later: Int[Any, " pairs"]
    first_slot: int = eqx.field(static=True)
    first_pivot: int = eqx.field(static=True)
    first_tile: int = eqx.field(static=True)

    @property
    def side(self) -> int:
        return self.boundary.shape[1]


class Plan(eqx.Module):
    """All that a numeric factorisation needs to know of a pattern."""

    tilings: tuple[Tiling, ...]
    slot: Int[Any, " n"]
    diagonal: Int[Any, " n"]
    """Each node's pivot in the store."""
    spare: Int[Any, " spare"]
    """The pivots of slots that have no node."""
    position: Int[Any, " nnz"]
    """Each entry of the matrix in the store."""
    on_diagonal: Bool[Any, " nnz"]
    degree: Int[Any, " n"]
    slots: int = eqx.field(static=True)
    entries: int = eqx.field(static=True)

    @property
    def rounds(self) -> int:
        return len(self.tilings[0].pivots.bounds) - 1


def analyse(n: int, rows: Indices, cols: Indices) -> Plan:
    """Plan the factorisation of n×n symmetric matrices with entries at (rows, cols).

    Raises `ValueError`, before anything of the factor's size is built, if the
    factorisation would need more than `MEMORY_LIMIT`.
    """
    keys = np.minimum(rows, cols).astype(int) * n + np.maximum(rows, cols)
    low, high = np.divmod(_distinct(keys[rows != cols]), n)
    fronts = merged(find_fronts(n, low, high))
    panels = split(fronts)
    _check_memory(n, panels, panels.rest + fronts.reach[panels.front])
    rank = np.argsort(np.argsort(fronts.of_node, kind="stable"))
    layout = _Layout(panels, *_boundaries(fronts, panels, rank[low], rank[high]))
    tilings = layout.tilings()
    slot = layout.slot[rank]
    spare = layout.side - layout.width
    places = np.repeat(layout.width, spare) + ranges(spare)
    indices = {
        "slot": slot,
        "diagonal": layout.position(rank, rank),
        "spare": np.repeat(layout.first_pivot, spare)
        + places * np.repeat(layout.side + 1, spare),
        "position": layout.position(rank[rows], rank[cols]),
        "degree": np.bincount(np.append(low, high), minlength=n),
    }
    margin = max(max(x.pivots.chunk, x.tiles.chunk) * x.side**2 for x in tilings)
    return Plan(
        tilings=tilings,
        on_diagonal=rows == cols,
        slots=layout.slots + max(x.pivots.chunk * x.side for x in tilings),
        entries=layout.entries + margin,
        **{name: np.asarray(array, np.int32) for name, array in indices.items()},
    )


def _distinct(keys: Indices) -> Indices:
    # Several times faster than `np.unique`, which hashes first.
    keys = np.sort(keys)
    return keys[np.diff(keys, prepend=-1) > 0]


def _check_memory(n: int, panels: Panels, reach: Indices) -> None:
    side = panels.side
    tiles = -(-reach // side)
    entries = int(np.sum((1 + tiles) * side**2))
    # The factor and its inverse, and the work of finding the runs.
    needed = 16 * entries + 24 * np.sum(tiles**2.0 * side, where=panels.final)
    if needed > MEMORY_LIMIT:
        raise ValueError(
            f"Factorising this graph of {n:,} nodes would need about "
            f"{needed / 2**30:.4g} GiB ({entries:,} entries after fill), over the "
            f"limit of {MEMORY_LIMIT / 2**30:g} GiB. Wrap the matrix in `Iterative` "
            "to solve without a factorisation."
        )


def _boundaries(
    fronts: Fronts, panels: Panels, a: Indices, b: Indices
) -> tuple[Indices, Indices]:
    """How many later nodes each panel touches, and their ranks, end to end.

    A front touches the later neighbours of its nodes, and what its children hand up.
    """
    n, count, parent = len(fronts.of_node), len(fronts.parent), fronts.parent
    owner = np.repeat(np.arange(count), fronts.width)
    depth = sum_to_root(np.where(parent < 0, count, parent), np.ones(count, int))
    edge_front, edge_rank = owner[np.minimum(a, b)], np.maximum(a, b)
    edge_depth = depth[edge_front]
    found = []
    front = rank = np.empty(0, int)
    for level in range(depth.max(), 0, -1):
        here = edge_depth == level
        front = np.append(parent[front], edge_front[here])
        rank = np.append(rank, edge_rank[here])
        found.append(_distinct((front * n + rank)[owner[rank] != front]))
        front, rank = np.divmod(found[-1], n)
    # With a front's own nodes in its list, each panel's boundary is a tail of that.
    front, rank = np.divmod(
        np.sort(np.concatenate([owner * n + np.arange(n), *found])), n
    )
    sizes = np.bincount(front)
    reach = panels.rest + (sizes - fronts.width)[panels.front]
    first = np.cumsum(sizes)[panels.front] - reach
    return reach, rank[np.repeat(first, reach) + ranges(reach)]


def _rounds(parent: Indices, entries: Indices) -> Indices:
    """The earliest round after its children's that has room for each panel.

    Whole levels of the tree would push one another out of the cache.
    """
    found, load, first = [0] * (len(parent) + 1), [0] * (len(parent) + 1), 0
    pairs = zip(parent.tolist(), entries.tolist(), strict=True)
    for panel, (above, size) in enumerate(pairs):
        own = max(found[panel], first)
        while load[own] >= ROUND_ENTRIES:
            first += own == first
            own += 1
        load[own] += size
        found[panel], found[above] = own, max(found[above], own + 1)
    return np.array(found[:-1])


def _stage(turn: Indices, rounds: int, side: int, cost: float) -> Stage:
    counts = np.bincount(turn, minlength=rounds)
    chunks = np.arange(1, max(STEP_ENTRIES // side**2, 1) + 1)
    steps = np.sum(-(-counts // chunks[:, None]), axis=1)
    best = chunks[np.argmin(steps * (STEP_COST + chunks * cost))]
    return Stage(np.append(0, np.cumsum(counts)).astype(np.int32), int(best))


class _Layout:
    """Where each panel lies. Nodes go by their rank in the order of elimination."""

    def __init__(self, panels: Panels, reach: Indices, boundary: Indices):
        self.side, self.width = side, width = panels.side, panels.width
        self.final, self.depth = panels.final, panels.depth
        self.reach, self.boundary, self.first_key = reach, boundary, starts(reach)
        self.owner = np.repeat(np.arange(len(side)), width)
        self.place = ranges(width)
        self.keys = np.repeat(np.arange(len(side)), reach) * width.sum() + boundary
        parent = np.full(len(side), -1)
        parent[reach > 0] = self.owner[boundary[self.first_key[reach > 0]]]
        self.tiles = -(-reach // side)
        self.round = _rounds(parent, (1 + self.tiles) * side**2)
        self.order = np.lexsort((panels.depth, self.round, side))
        back = np.argsort(self.order)

        def laid_out(sizes: Indices, first: int) -> tuple[Indices, int]:
            return first + starts(sizes[self.order])[back], int(first + sizes.sum())

        self.first_slot, self.slots = laid_out(side, side.max())
        self.first_pivot, end = laid_out(side**2, 2 * side.max() ** 2)
        self.first_tile, self.entries = laid_out(self.tiles * side**2, end)
        self.slot = self.first_slot[self.owner] + self.place

    def row_start(self, rank: Indices) -> Indices:
        return self.place[rank] * self.side[self.owner[rank]]

    def column(self, panel: Indices, rank: Indices) -> Indices:
        """Where the first row of a panel meets a node, in the store."""
        found = self.first_pivot[panel] + self.place[rank]
        beyond = self.owner[rank] != panel
        panel, side = panel[beyond], self.side[panel[beyond]]
        key = np.searchsorted(self.keys, panel * len(self.owner) + rank[beyond])
        tile, place = np.divmod(key - self.first_key[panel], side)
        found[beyond] = self.first_tile[panel] + tile * side**2 + place
        return found

    def position(self, a: Indices, b: Indices) -> Indices:
        """Where the entry between two nodes lies in the store."""
        low, high = np.minimum(a, b), np.maximum(a, b)
        return self.row_start(low) + self.column(self.owner[low], high)

    def tilings(self) -> tuple[Tiling, ...]:
        sides = self.side[self.order]
        return tuple(
            self._tiling(self.order[sides == x], x) for x in np.unique(sides).tolist()
        )

    def _tiling(self, members: Indices, side: int) -> Tiling:
        counts = self.tiles[members]
        panel, number = np.repeat(np.arange(len(members)), counts), ranges(counts)
        final = self.final[members][panel]
        partners = np.where(final, number + 1, 1)
        later = np.repeat(np.arange(len(panel)), partners)
        first_of = np.zeros(len(self.side), int)
        first_of[members] = starts(counts)
        follows = self.depth[members][panel] > 0
        previous = np.where(follows, first_of[members[panel] - 1] + number + 1, -1)

        own = np.repeat(members, counts * side)
        place = ranges(counts * side)
        real, last = place < self.reach[own], self.reach[own] - 1
        rank = self.boundary[self.first_key[own] + np.minimum(place, last)]
        opens = (place == 0) | (np.diff(self.owner[rank], prepend=-1) != 0)
        heads = np.flatnonzero(opens)
        first = heads // side
        lengths = (self.tiles[own[heads]] - number[first]) * (final | (number == 0))[
            first
        ]
        source = np.repeat(first * side, lengths * side) + ranges(lengths * side)
        head = np.repeat(heads, lengths * side)
        used = real[source] & (source >= head)
        # Additions to one place of scrap would have to wait for each other.
        runs = np.tile(np.arange(side, dtype=np.int32), (1 + lengths.sum(), 1))
        runs.ravel()[side:][used] = self.column(
            self.owner[rank[head[used]]], rank[source[used]]
        )

        turn = self.round[members]
        rounds = turn, turn[panel], turn[panel[later]]
        each = costs_of(side)
        costs = each.pivot, each.tile, each.product + each.scatter
        pivots, tiles, pairs = (
            _stage(when, self.round.max() + 1, side, cost)
            for when, cost in zip(rounds, costs, strict=True)
        )

        def padded(x: Indices, stage: Stage) -> Indices:
            return np.concatenate(
                [x, np.zeros((stage.chunk, *x.shape[1:]), int)]
            ).astype(np.int32)

        def by_tile(x: Indices) -> Indices:
            return padded(x.reshape(-1, side), tiles)

        return Tiling(
            pivots,
            tiles,
            pairs,
            runs=runs,
            panel=padded(panel, tiles),
            boundary=by_tile(real * self.slot[rank]),
            row_start=by_tile(self.row_start(rank)),
            run_start=by_tile((1 + starts(lengths) - first)[np.cumsum(opens) - 1]),
            previous=padded(previous, tiles) if follows.any() else None,
            earlier=padded(later - number[later] + ranges(partners), pairs),
            later=padded(later, pairs),
            first_slot=int(self.first_slot[members[0]]),
            first_pivot=int(self.first_pivot[members[0]]),
            first_tile=int(self.first_tile[members[0]]),
        )
