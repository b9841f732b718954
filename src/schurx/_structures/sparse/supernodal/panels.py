"""Regroup fronts into panels, which are cut into square tiles of a few sizes.

A panel eliminates up to a tile's side of pivots. It has one tile for those, and a row
of tiles for its boundary. Each pair of the latter gives a tile of its Schur complement.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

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
    """The pivots of its front that come after its own. They fill whole tiles."""
    depth: Indices
    """How many panels just before it have left their updates to it."""
    final: Bool[np.ndarray, " _"]
    """False if it updates the next panel only, and leaves the rest to that one."""


class Costs(NamedTuple):
    """Rough nanoseconds for the work on one tile."""

    pivot: Any
    tile: Any
    product: Any
    scatter: Any


def costs_of(side: Any) -> Costs:
    area, product = side**2, 300 + 0.7 * side**2 + 0.02 * side**3
    return Costs(8 * area + 0.15 * side**3, 5 * area + product, product, 2.5 * area)


def _cost_in(side: Any, width: Any, reach: Any) -> Any:
    count, last, each = -(-width // side), -(-reach // side), costs_of(side)
    tiles = count * (last + (count - 1) / 2)
    pairs = last * (last + 1) / 2
    top = last + count
    products = ((top**3 - top) - (last**3 - last)) / 6
    return (
        count * each.pivot
        + tiles * each.tile
        + products * each.product
        + (pairs + tiles - last) * each.scatter
    )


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
    rest = (counts[front] - 1 - ranges(counts)) * side[front]
    width = np.minimum(fronts.width[front] - rest, side[front])
    # To scatter a front's updates once repays a further loop only with large tiles.
    waits = side[front] > SIDES[0]
    final = (rest == 0) | ~waits
    return Panels(front, side[front], width, rest, waits * ranges(counts), final)
