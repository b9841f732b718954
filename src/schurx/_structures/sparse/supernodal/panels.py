"""Regroup fronts into panels, which are cut into square tiles of a few sizes.

A panel eliminates up to a tile's side of pivots. It has one tile for those, and a row
of tiles for its boundary. Each pair of the latter gives a tile of its Schur complement.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from ..indexing import Indices
from .tree import Fronts

SIDES = 16, 32, 64, 128
# A second side doubles the time to compile, so it must save this share of the cost.
WORTH_A_SIDE = 0.15


class Panels(NamedTuple):
    """The panels of each front follow one another, and the fronts keep their order."""

    front: Indices
    side: Indices
    width: Indices
    rest: Indices
    """The pivots of its front that come after its own."""


def stage_costs(side: Any) -> tuple[Any, Any, Any]:
    """Rough nanoseconds for a pivot tile, a boundary tile and a pair of those."""
    area, product = side**2, 350 + 0.02 * side**3
    return 8 * area + 0.15 * side**3, 6 * area + product, 1.5 * area + product


def _cost_in(side: Any, width: Any, reach: Any) -> Any:
    pivot, tile, pair = stage_costs(side)
    count = -(-width // side)
    first, last = -(-(reach + width) // side) - 1, -(-reach // side)
    tiles = (first * (count > 1) + last * (1 + (count == 1))) / 2
    return count * (pivot + tiles * tile + tiles * (tiles + 1) / 2 * pair)


def ranges(lengths: Indices) -> Indices:
    """`arange` of each length, end to end."""
    return np.arange(lengths.sum()) - np.repeat(starts(lengths), lengths)


def starts(lengths: Indices) -> Indices:
    return np.cumsum(lengths) - lengths


def merged(fronts: Fronts) -> Fronts:
    """Fewer fronts, wherever the added zeros cost less than a front does."""

    @functools.cache
    def cost(width: int, reach: int) -> float:
        return min(_cost_in(side, width, reach) for side in SIDES)

    count = len(fronts.parent)
    parent = np.where(fronts.parent < 0, count, fronts.parent)
    order = np.lexsort((-fronts.reach, parent))
    width, reach = [*fronts.width.tolist(), 0], [*fronts.reach.tolist(), 0]
    room = (np.array(width) + reach).tolist()
    into, sibling, family = list(range(count)), 0, -1
    for child, above in zip(order.tolist(), parent[order].tolist(), strict=True):
        w, r = width[child], reach[child]
        own, theirs = cost(w, r), (width[above], reach[above])
        if above < count and cost(w + theirs[0], theirs[1]) < own + cost(*theirs):
            into[child], width[above] = above, w + theirs[0]
            continue
        if family == above:
            both = width[sibling] + w, min(reach[sibling] + r, room[above])
            if cost(*both) < own + cost(width[sibling], reach[sibling]):
                into[sibling], (width[child], reach[child]) = child, both
        sibling, family = child, above
    return _joined(fronts, np.array(into), np.array(width), np.array(reach))


def _joined(fronts: Fronts, into: Indices, width: Indices, reach: Indices) -> Fronts:
    while (into[into] != into).any():
        into = into[into]
    kept = np.flatnonzero(into == np.arange(len(into)))
    # Siblings have left their places, but each still comes before its old parent.
    kept = kept[np.argsort(fronts.parent[kept] % (len(into) + 1), kind="stable")]
    label = np.full(len(into) + 1, -1)
    label[kept] = np.arange(len(kept))
    label[:-1] = label[into]
    return Fronts(
        label[fronts.of_node], label[fronts.parent[kept]], width[kept], reach[kept]
    )


def split(fronts: Fronts) -> Panels:
    """Cut each front into panels, of the one or two sides that suit the whole best."""
    costs = _cost_in(np.array(SIDES)[:, None], fronts.width, fronts.reach)
    choices = itertools.combinations_with_replacement(range(len(SIDES)), 2)

    def total(pair: tuple[int, int]) -> float:
        cost = np.minimum(costs[pair[0]], costs[pair[1]]).sum()
        return cost * (1 + WORTH_A_SIDE * (pair[0] != pair[1]))

    small, large = min(choices, key=total)
    side = np.where(costs[small] <= costs[large], SIDES[small], SIDES[large])
    counts = -(-fronts.width // side)
    front = np.repeat(np.arange(len(side)), counts)
    left = fronts.width[front] - ranges(counts) * side[front]
    width = np.minimum(left, side[front])
    return Panels(front, side[front], width, left - width)
