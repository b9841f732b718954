"""Ways to name some of the variables: by index or by mask."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from .refusal import is_traced


class Mask(eqx.Module):
    """True for the entries that are kept.

    `most_gaps` bounds the number of false entries, or is None if that is unknown.
    """

    keep: Bool[Array, " n"]
    most_gaps: int | None = eqx.field(static=True, default=None)

    @classmethod
    def of(cls, keep: Bool[Array | np.ndarray, " n"]) -> "Mask":
        if is_traced(keep):
            return cls(jnp.asarray(keep))
        gaps = len(keep) - int(np.count_nonzero(keep))
        # Rounded up by at most an eighth, so that like masks share compiled code.
        step = max(32, 2 ** (gaps.bit_length() - 4))
        return cls(jnp.asarray(keep), min(max(-(-gaps // step), 1) * step, len(keep)))


class Selection(eqx.Module):
    """Indices into `size` variables, all in range. None stands for all, in order."""

    index: Int[Array, " m"] | None
    size: int = eqx.field(static=True)
    unique: bool = eqx.field(static=True, default=True)

    def __len__(self) -> int:
        return self.size if self.index is None else self.index.shape[-1]

    def indices(self) -> Int[Array, " m"]:
        return jnp.arange(self.size) if self.index is None else self.index

    def take(self, x: Array, axis: int = 0) -> Array:
        """The selected rows of `x`."""
        if self.index is None:
            return x
        if len(self) == 0:
            return lax.slice_in_dim(x, 0, 0, axis=axis)
        return jnp.take(x, self.index, axis=axis, mode="clip")

    def spread(self, x: Array) -> Array:
        """The transpose of `take`: add each row of `x` to its place among zeros."""
        if self.index is None:
            return x
        return jnp.zeros((self.size, *x.shape[1:]), x.dtype).at[self.index].add(x)

    def within(self, outer: "Selection") -> "Selection":
        """This selection of what `outer` selected, as a selection of the whole."""
        if outer.index is None:
            return self
        return Selection(
            self.take(outer.index), outer.size, self.unique and outer.unique
        )

    def mask(self) -> Mask:
        keep = self.spread(jnp.ones(len(self), jnp.int32)) > 0
        return Mask(keep, self.size - len(self) if self.unique else None)
