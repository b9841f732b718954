"""Where the blocks of each batch lie along one side of a block-diagonal matrix."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

Runs = tuple[tuple[int, int], ...]
"""In order along the diagonal: a batch's number, and how many of its blocks follow."""


@dataclasses.dataclass(frozen=True)
class Layout:
    runs: Runs
    sizes: tuple[int, ...]
    """The size of one block of each batch."""

    @property
    def counts(self) -> list[int]:
        batches, lengths = zip(*self.runs, strict=True)
        return np.bincount(batches, lengths).astype(int).tolist()

    @property
    def size(self) -> int:
        return int(np.dot(self.counts, self.sizes))

    def _order(self) -> np.ndarray | None:
        """The rows sorted by batch, or None if they already are."""
        if len(self.runs) == len(self.sizes):
            return None
        batches, lengths = np.array(self.runs).T
        rows = np.repeat(batches, lengths * np.array(self.sizes)[batches])
        return np.argsort(rows, kind="stable")

    def starts(self) -> list[np.ndarray]:
        """The first row of each block, in batches."""
        batches = np.repeat(*np.array(self.runs).T)
        lengths = np.array(self.sizes)[batches]
        starts = np.cumsum(lengths) - lengths
        return [starts[batches == number] for number in range(len(self.sizes))]

    def spread(self, number: int, stack: Array) -> Array:
        """The k columns of each block of one batch, as columns of the whole."""
        count, size, k = stack.shape
        if not k:
            return jnp.zeros((self.size, 0), stack.dtype)
        own = stack[:, :, None] * jnp.eye(count, dtype=stack.dtype)[:, None, :, None]
        shapes = zip(self.counts, self.sizes, strict=True)
        parts = [jnp.zeros((*shape, count * k), stack.dtype) for shape in shapes]
        parts[number] = own.reshape(count, size, count * k)
        return self.join(parts)

    def split(self, x: Array) -> list[Array]:
        """The rows of `x` as one `(count, size, ...)` array for each batch."""
        order, shapes = self._order(), list(zip(self.counts, self.sizes, strict=True))
        ends = np.cumsum(np.prod(shapes, axis=1))
        parts = jnp.split(x if order is None else x[order], ends[:-1])
        return [
            part.reshape(*shape, *x.shape[1:])
            for part, shape in zip(parts, shapes, strict=True)
        ]

    def join(self, parts: Sequence[Array]) -> Array:
        """The inverse of `split`."""
        order = self._order()
        x = jnp.concatenate([lax.collapse(part, 0, 2) for part in parts])
        return x if order is None else x[np.argsort(order)]
