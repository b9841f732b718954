"""The one way to name some rows: by index, by mask, or by both."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from .._numerics import sizes
from .module import Module
from .refusal import is_traced


class Rows(Module):
    """Some of `size` rows. Their number is fixed, and which they are may be traced.

    `index` picks rows, and `keep` then switches some of those off, which changes no
    shape. With neither, these are all the rows in order.

    Examples:
        >>> import jax.numpy as jnp, schurx as sx
        >>> rows = sx.Rows(3, jnp.array([2, 0]))
        >>> rows.take(jnp.array([5, 6, 7])).tolist(), len(rows)
        ([7, 5], 2)
    """

    size: int = eqx.field(static=True)
    index: Int[Array, " m"] | None = None
    """Indices that are all in range, or None for every row."""
    keep: Bool[Array, " m"] | None = None
    """False for each row that is switched off, or None if there is none."""
    unique: bool = eqx.field(static=True, default=True, kw_only=True)
    """Whether no row that is kept is picked twice."""
    most_gaps: int | None = eqx.field(static=True, default=None, kw_only=True)
    """A bound on the rows that are switched off, or None if that is unknown."""
    most_kept: int | None = eqx.field(static=True, default=None, kw_only=True)
    """The same for the rows that are kept."""

    @classmethod
    def where(cls, keep: Bool[Array | np.ndarray, " n"]) -> "Rows":
        """Every row, with those switched off where `keep` is false."""
        n = len(keep)
        if is_traced(keep):
            return cls(n, None, keep)  # type: ignore[arg-type]
        count = int(np.count_nonzero(keep))
        gaps, kept = (min(sizes.rounded_up(x), n) for x in (n - count, count))
        return cls(
            n,
            None,
            jax.device_put(np.array(keep)),
            most_gaps=gaps,
            most_kept=kept,
        )

    def __len__(self) -> int:
        return self.size if self.index is None else self.index.shape[-1]

    def indices(self) -> Int[Array, " m"]:
        """The index of each row."""
        return jnp.arange(self.size) if self.index is None else self.index

    def at(self, places: Array) -> Array:
        """The indices of the rows at these places."""
        return places if self.index is None else jnp.asarray(self.index)[places]

    def flags(self) -> Bool[Array, " m"]:
        """Whether each row is kept."""
        return jnp.ones(len(self), bool) if self.keep is None else self.keep

    def take(self, x: Array, axis: int = 0) -> Array:
        """These rows of `x`, with zeros in those that are switched off."""
        if len(self) == 0:
            return lax.slice_in_dim(x, 0, 0, axis=axis)
        if self.index is not None:
            x = jnp.take(x, self.index, axis=axis, mode="clip")
        return self._zeroed(x, axis)

    def spread(self, x: Array) -> Array:
        """The transpose of `take`: add each row of `x` to its place among zeros."""
        x = self._zeroed(x, 0)
        if self.index is None:
            return x
        return jnp.zeros((self.size, *x.shape[1:]), x.dtype).at[self.index].add(x)

    def _zeroed(self, x: Array, axis: int) -> Array:
        if self.keep is None:
            return x
        others = [other for other in range(x.ndim) if other != axis]
        return jnp.where(jnp.expand_dims(self.keep, others), x, jnp.zeros((), x.dtype))

    def listed(self) -> "Rows":
        """The rows that `index` picks, with all of them switched on."""
        if self.keep is None:
            return self
        unique = self.index is None or (self.unique and self.most_gaps is not None)
        return Rows(self.size, self.index, unique=unique)

    def switches(self) -> "Rows":
        """`keep` alone, as rows of what `index` picks."""
        return dataclasses.replace(self, size=len(self), index=None, unique=True)

    def keeping(self, mask: "Rows") -> "Rows":
        """These rows, with those switched off too that a mask of them leaves out."""
        if mask.keep is None:
            return self
        keep, gaps, kept = mask.keep, mask.most_gaps, mask.most_kept
        if self.keep is not None:
            keep, own = keep & self.keep, self.most_gaps
            gaps = None if gaps is None or own is None else min(gaps + own, len(self))
            kept = min(filter(None, (kept, self.most_kept)), default=None)
        return dataclasses.replace(self, keep=keep, most_gaps=gaps, most_kept=kept)

    def within(self, outer: "Rows") -> "Rows":
        """These rows of what `outer` picks, as rows of the whole, with no mask."""
        if outer.index is None:
            return self
        return Rows(
            outer.size, self.take(outer.index), unique=self.unique and outer.unique
        )

    def mask(self) -> "Rows":
        """The same set as a mask over every row."""
        if self.index is None:
            return self
        keep = self.spread(jnp.ones(len(self), jnp.int32)) > 0
        gaps = 0 if self.keep is None else self.most_gaps
        known = self.unique and gaps is not None
        most = self.size - len(self) + (gaps or 0) if known else None
        kept = min(len(self), self.size)
        return Rows(self.size, None, keep, most_gaps=most, most_kept=kept)

    def others(self) -> "Rows":
        """The rest, as a mask over every row."""
        mask = self.mask()
        kept = 0 if mask.keep is None else mask.most_gaps
        return Rows(
            self.size, None, ~mask.flags(), most_gaps=mask.most_kept, most_kept=kept
        )


def on_both_sides(rows: Rows, matrix: Array) -> Array:
    """These rows of it and the same columns, with zeros where they are switched off."""
    return rows.take(rows.take(matrix), axis=1)


def in_whole(rows: Rows, outer: Rows) -> Rows:
    """`rows.within(outer)`, keeping the mask of `rows`."""
    return rows.listed().within(outer).keeping(rows.switches())
