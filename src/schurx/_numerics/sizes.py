"""Every size at which a method changes. None of them changes a verdict.

The two memory limits are the exception, and the manual states both. The sizes that
choose between kernels of one method lie beside those kernels.
"""

import math
from collections.abc import Iterable

import jax

DENSE_LIMIT_BYTES = 8 * 2**30
MOST_GAPS = 4096
"""The most cells of a grid that are eliminated as one dense block."""
MOST_HIDDEN = 64
"""The most zeros of a precision that count as flat directions beside a matrix `H`."""
MOST_PAIRED = 64
"""The most entries of a sparse row whose variance is summed over their pairs."""
MOST_REFINED = 4096
"""The most variances that are refined, at a product each."""


def fits_in_reserve(*shape: int) -> bool:
    """Whether a fallback may use such an array, which `jit` reserves needed or not."""
    return math.prod(shape) <= 4096**2


def is_tiny(n: float) -> bool:
    """Whether a dense factor costs less to make than any way of avoiding it."""
    return n <= 64


def longest_side(arrays: Iterable[jax.Array]) -> float:
    """Infinite where loops could not stand in for a library."""
    sides = [side or math.inf for array in arrays for side in array.shape]
    return max(sides, default=1) if jax.default_backend() == "cpu" else math.inf


def suits_one_kernel(side: float) -> bool:
    """Whether launching each operation would cost more than its arithmetic."""
    return side <= 32


def is_small(n: int) -> bool:
    """Whether n products or solves are affordable with any structure."""
    return n <= 256


def is_small_graph(nodes: int) -> bool:
    """Whether a dense factor is quicker than a sparse one, to compile and to run."""
    return nodes <= 256


def is_small_grid(cells: int) -> bool:
    """Whether a dense factor is quicker than eliminating gaps."""
    return cells <= 1024


def is_direct_grid(cells: int) -> bool:
    """Whether a sparse factor of a grid is affordable, in three dimensions too."""
    return cells <= 2**18


def is_tall(rows: int, variables: int) -> bool:
    """Whether readings so outnumber the variables that pooling them pays."""
    return rows > 2 * variables > 0 and not is_tiny(rows)


def is_tall_map(rows: int, columns: int) -> bool:
    """Whether `J K Jᵀ` is better held as a low rank than as its entries."""
    return rows > max(columns, 16)


def is_wide_map(rows: int, columns: int) -> bool:
    """Whether `J K Jᵀ` is so much smaller than its parts that it replaces them."""
    return 2 * rows <= columns


def is_narrow(count: int, size: int) -> bool:
    """Whether a dense block is no larger than a few columns of the whole."""
    return count**2 <= 4 * size


def is_worth_eliminating(count: int) -> bool:
    """Whether a marginal of a structured precision is formed, at a solve a row."""
    return count <= 512


def is_few(count: int, size: int) -> bool:
    """Whether a dense block on `count` of `size` rows beats one on all the others."""
    return count <= min(size // 2, MOST_GAPS)


def is_sliver(count: int, size: int) -> bool:
    """Whether reading `count` rows of a stored matrix beats one pass over all."""
    return 16 * count <= size


def has_few_gaps(most_gaps: int | None) -> bool:
    """Whether gaps can be eliminated. A traced mask is given the chance."""
    return most_gaps is None or most_gaps <= MOST_GAPS


def rounded_up(count: int) -> int:
    """At most an eighth more, so that like counts share compiled code."""
    step = max(32, 2 ** (count.bit_length() - 4))
    return max(-(-count // step), 1) * step


def padded_readings(count: int, variables: int) -> int:
    """How many rows an eager update works on, or -1 where padding would cost more."""
    rows = next((size for size in (16, 64, 128) if count <= size), rounded_up(count))
    if not 0 < count <= 1024:
        return -1
    return rows if count > variables else min(rows, variables)


def room_for(count: int, rows: int, variables: int) -> int:
    """How many rows an eager posterior has, once it holds `count` readings."""
    least = 64 if variables < 128 and count <= 64 else 128
    return max(rows, least) if count <= max(rows, least) else rounded_up(5 * count // 4)


def is_quick_to_check(n: int) -> bool:
    """Whether a Cholesky test costs little beside forming the matrix."""
    return n <= 2048
