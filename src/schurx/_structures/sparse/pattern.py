"""Sparsity patterns and their algebra. They live on the host and are never traced."""

import functools
import hashlib
from typing import NamedTuple

import numpy as np
import scipy.sparse

from .indexing import Indices
from .supernodal.plan import MEMORY_LIMIT

MOST_TERMS = MEMORY_LIMIT // 64
"""Sorting the terms of a matrix takes about eight words for each."""


class Pattern:
    """Where a matrix has entries: sorted by row and column, with no repeats.

    A square pattern holds the whole diagonal, so pins and noise never change it.
    Equal patterns compare equal, and so share compiled code and one analysis.
    """

    def __init__(self, shape: tuple[int, int], rows: Indices, cols: Indices):
        self.shape = shape
        self.rows, self.cols = rows.astype(np.int32), cols.astype(np.int32)
        digest = hashlib.sha256(self.rows.tobytes())
        digest.update(self.cols.tobytes())
        self._key = shape, digest.digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Pattern({self.shape[0]}×{self.shape[1]}, {len(self)} entries)"

    @functools.cached_property
    def is_tridiagonal(self) -> bool:
        return bool(np.all(np.abs(self.rows - self.cols) <= 1))

    @functools.cached_property
    def diagonal(self) -> Indices:
        """The entries that lie on the diagonal."""
        return np.flatnonzero(self.rows == self.cols).astype(np.int32)

    @functools.cached_property
    def alone(self) -> np.ndarray:
        """Whether each row has one entry at most."""
        return np.diff(self.starts) <= 1

    @functools.cached_property
    def starts(self) -> Indices:
        """The first entry of each row, and then the end."""
        return np.searchsorted(self.rows, np.arange(self.shape[0] + 1)).astype(np.int32)


def gather(
    shape: tuple[int, int], rows: Indices, cols: Indices
) -> tuple[Pattern, Indices]:
    """The pattern of entries in any order, and the place in it of each one."""
    height, width = int(shape[0]), int(shape[1])
    if max(height, width) >= 2**31:
        raise ValueError(f"A sparse matrix of shape {shape} is past the limit of 2³¹.")
    keys = rows.astype(np.int64) * width + cols.astype(np.int64)
    if height == width:
        keys = np.append(keys, np.arange(width) * (width + 1))
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    first = np.diff(keys, prepend=-1) > 0
    place = np.empty(len(keys), np.int32)
    place[order] = np.cumsum(first) - 1
    pattern = Pattern((height, width), *np.divmod(keys[first], max(width, 1)))
    return pattern, place[: len(rows)]


@functools.lru_cache(maxsize=8)
def transposed(pattern: Pattern) -> tuple[Pattern, Indices]:
    return gather(pattern.shape[::-1], pattern.cols, pattern.rows)


@functools.lru_cache(maxsize=8)
def mirror_of(pattern: Pattern) -> Indices:
    """For each entry (i, j), the place of (j, i), or one past the end."""
    return places_of(pattern, pattern.cols, pattern.rows)


def places_of(pattern: Pattern, rows: Indices, cols: Indices) -> Indices:
    """The place of each of these entries, or one past the end."""
    count, where = len(pattern), (pattern.cols, pattern.starts)
    places = scipy.sparse.csr_array((np.arange(1, count + 1), *where), pattern.shape)
    found = places[rows, cols] if len(rows) else np.zeros(0, int)
    return np.where(found > 0, found - 1, count).astype(np.int32)


def pairs_within_rows(pattern: Pattern, some: np.ndarray) -> tuple[Indices, Indices]:
    """The places a ≤ b of each pair of entries that share one of `some` rows."""
    ends, own = pattern.starts[1:][pattern.rows], np.arange(len(pattern))
    repeats = some[pattern.rows] * (ends - own)
    left = np.repeat(own, repeats)
    right = np.arange(len(left)) + (ends - np.cumsum(repeats))[left]
    return left.astype(np.int32), right.astype(np.int32)


@functools.lru_cache(maxsize=8)
def union(a: Pattern, b: Pattern) -> tuple[Pattern, Indices]:
    """The pattern of a sum, and the places of the entries of `a` and then of `b`."""
    return gather(a.shape, np.append(a.rows, b.rows), np.append(a.cols, b.cols))


@functools.lru_cache(maxsize=8)
def kronecker(a: Pattern, b: Pattern) -> tuple[Pattern, Indices]:
    """The pattern of `a ⊗ b`, and the place of each entry of `a` times each of `b`."""
    (p, q), (r, s) = a.shape, b.shape
    rows = np.add.outer(a.rows.astype(np.int64) * r, b.rows)
    cols = np.add.outer(a.cols.astype(np.int64) * s, b.cols)
    return gather((p * r, q * s), rows.ravel(), cols.ravel())


class Terms(NamedTuple):
    """A product: entry `place[t]` gains the entries `left[t]` times `right[t]`."""

    pattern: Pattern
    place: Indices
    left: Indices
    right: Indices


def count_terms(a: Pattern, b: Pattern) -> int:
    return int(np.bincount(b.rows, minlength=b.shape[0])[a.cols].sum())


@functools.lru_cache(maxsize=8)
def product(a: Pattern, b: Pattern) -> Terms:
    row_sizes = np.bincount(b.rows, minlength=b.shape[0])
    repeats = row_sizes[a.cols]
    count = int(repeats.sum())
    if count > MOST_TERMS:
        raise ValueError(
            f"This sparse product has {count:,} terms and would need about "
            f"{64 * count / 2**30:,.0f} GiB, over the limit of "
            f"{MEMORY_LIMIT / 2**30:g} GiB."
        )
    left = np.repeat(np.arange(len(a), dtype=np.int32), repeats)
    shift = np.cumsum(row_sizes)[a.cols] - np.cumsum(repeats)
    right = (np.arange(count) + shift[left]).astype(np.int32)
    pattern, place = gather((a.shape[0], b.shape[1]), a.rows[left], b.cols[right])
    return Terms(pattern, place, left, right)
