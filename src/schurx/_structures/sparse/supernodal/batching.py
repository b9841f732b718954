"""Gather fronts into a short sequence of batches, each padded to one shape."""

import numpy as np

from .tree import Fronts, Indices, front_cost

# A batch adds to compile time, so it must save this many nanoseconds of padding,
# and at least this share of the whole factorisation.
BATCH_COST, BATCH_SHARE = 2e6, 0.005


def batch_fronts(fronts: Fronts) -> list[Indices]:
    """Batches of fronts, every child in an earlier batch than its parent."""
    total = front_cost(fronts.width, fronts.reach).sum()
    price = max(BATCH_COST, BATCH_SHARE * total)
    height = _heights(fronts.parent)
    order = np.argsort(height, kind="stable")
    levels = np.split(order, np.flatnonzero(np.diff(height[order])) + 1)
    return [batch for level in levels for batch in _split(fronts, level, price)]


def _heights(parent: Indices) -> Indices:
    height = [0] * (len(parent) + 1)
    for front, above in enumerate(parent.tolist()):
        height[above] = max(height[above], height[front] + 1)
    return np.array(height[:-1])


def _split(fronts: Fronts, members: Indices, price: float) -> list[Indices]:
    """Cut a set of independent fronts by size for as long as a cut pays its price."""
    width, reach = fronts.width[members], fronts.reach[members]

    def prefix_costs(order: Indices) -> np.ndarray:
        padded = (np.maximum.accumulate(size[order]) for size in (width, reach))
        return np.arange(1, len(order) + 1) * front_cost(*padded)

    best, parts = len(members) * front_cost(width.max(), reach.max()) - price, None
    for key in (width, reach, front_cost(width, reach)):
        order = np.argsort(key, kind="stable")
        costs = prefix_costs(order)[:-1] + prefix_costs(order[::-1])[-2::-1]
        if costs.min(initial=np.inf) < best:
            best, parts = costs.min(), np.split(members[order], [costs.argmin() + 1])
    if parts is None:
        return [members]
    return [batch for part in parts for batch in _split(fronts, part, price)]
