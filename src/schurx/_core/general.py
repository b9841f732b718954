"""What works on any operator: its entries, its factor and its checks."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._numerics import cholesky, dense, effort, lanczos, roundoff, sizes
from .._numerics.effort import Effort
from .._numerics.repair import repaired
from . import rules
from .dense_factor import CholeskyFactor, LUFactor, verify_symmetric
from .factor import (
    Columns,
    Factor,
    Need,
    RegularisedFactor,
    Vector,
    frozen,
    spoiled,
    without_jitter,
)
from .refusal import (
    NOT_FINITE,
    NOT_SEMIDEFINITE,
    NOT_SYMMETRIC,
    Guard,
    about,
    is_diagnosing,
    passes,
    refuse_large_dense,
    require,
)
from .rows import Rows, on_both_sides
from .stored import Stored

if TYPE_CHECKING:
    from .operator import Operator

Kind = TypeVar("Kind", bound="Operator")
Truth = Bool[Array, ""]

ON_A_SUBSPACE = (
    "An `intrinsic` covariance is singular, so it has no inverse and no stored factor. "
    "Alone or as a block, its `log_prob`, `entropy` and `logdet` are taken on its "
    "subspace."
)


def extent(operator: "Operator") -> int:
    """The longest vector that a product with it holds."""
    return max([*operator.shape, *map(extent, operator.children())])


def densified(operator: "Operator") -> Float[Array, "m n"]:
    """The dense matrix for a fallback, which is refused past 8 GiB."""
    refuse_large_dense(operator.shape, operator.dtype, type(operator).__name__)
    return all_entries(operator)


def all_entries(operator: "Operator") -> Float[Array, "m n"]:
    """The block of every row and column, which is principal if it is square."""
    rows, columns = map(Rows, operator.shape)
    return operator.block(rows, rows if len(rows) == len(columns) else columns)


def times(operator: "Operator", vector: Vector) -> Float[Array, " m"]:
    """`mv` inside a call, which has made its checks."""
    return operator.matmul(vector[:, None])[:, 0]


def root_of_gain(gain: Array) -> Array:
    """What multiplies a draw when `gain` multiplies a covariance."""
    return require(gain >= 0, NOT_SEMIDEFINITE) * roundoff.safe_sqrt(gain)


def settled(matrix: Float[Array, "n n"], magnitude: Vector) -> Float[Array, "n n"]:
    """A covariance that is a difference, fit to be passed on as a bare array."""
    matrix, sound = repaired(matrix, magnitude)
    with about("covariance"):
        return require(sound | jnp.any(jnp.isnan(matrix)), NOT_SEMIDEFINITE) * matrix


def flattened(operator: "Operator") -> "Operator":
    """The form in which it is factorised: itself, or its parts as one sparse matrix."""
    return rules.flattenings(operator, None) or operator


def factor_of(operator: "Operator", need: Need, *, subspace: bool = False) -> Factor:
    """The stored factor or a new one. Only a density may be on a `subspace`."""
    if operator._stored is not None:
        bare = operator.replace()
        factor = operator._stored.restore(bare, lambda: densified(bare))
        fit = need.allows_jitter or operator._stored.definite
        return factor if fit else without_jitter(factor)
    if is_diagnosing():
        # A factorisation only fails. These say why, and leave singularity to it.
        require_finite_leaves(operator)
        if need is not Need.INVERTIBLE or operator.semidefinite:
            operator.verify(Need.SEMIDEFINITE, Rows(operator.shape[0]))
    factor = flattened(operator).factor(need)
    if not subspace and factor.nullity() is not None:
        raise ValueError(ON_A_SUBSPACE)
    return factor


def promise(operator: "Operator") -> "Operator":
    """The operator tagged as a covariance. One with a stored factor already is."""
    return operator.promised() if operator._stored is None else operator


def with_factor(operator: Kind, need: Need) -> Kind:
    """The operator with a factor that the rest of this call shares."""
    return holding(operator, factor_of(operator, need), not need.allows_jitter)


def holding(operator: Kind, factor: Factor, definite: bool = True) -> Kind:
    """The same, for a factor that is at hand."""
    return operator.replace(_stored=Stored.for_this_call(factor, definite))


def dense_factor(operator: "Operator", need: Need) -> Factor:
    """LU, Cholesky, or in a careful attempt the square-root factor of its parts."""
    if need is Need.INVERTIBLE and not operator.semidefinite:
        return LUFactor.of(densified(operator))
    refinable = is_refinable(operator)
    if not (refinable and effort.is_careful()):
        doubtful = refinable and effort.is_provisional(operator.dtype, refinable)
        return dense_root(operator, need, doubtful)
    return spoiled(
        rules.square_roots(operator, need), verified(operator, Need.SYMMETRIC)
    )


def dense_root(
    operator: "Operator", need: Need = Need.SEMIDEFINITE, refinable: bool = False
) -> CholeskyFactor:
    """The Cholesky factor of its entries."""
    matrix, magnitude = densified(operator), operator.magnitude()
    symmetric = verify_symmetric(
        matrix, magnitude, Rows(len(matrix)), need.allows_jitter
    )
    return spoiled(CholeskyFactor.of(matrix, magnitude, need, refinable), symmetric)


def settled_root(operator: "Operator") -> CholeskyFactor:
    """`dense_root`, where a difference gets jitter by its own size, not its terms'."""
    if not operator._subtracts():
        return dense_root(operator)
    matrix = settled(densified(operator), operator.magnitude())
    return CholeskyFactor.of(matrix, dense.diagonal(matrix), Need.SEMIDEFINITE)


def root_of(operator: "Operator") -> "Operator":
    """Its own root, or else a dense or a lazy one."""
    return operator.root() or rules.roots(operator, None)


def share_rounded(operator: "Operator", magnitude: Vector) -> Vector | float:
    """`roundoff.share_rounded`, with the row sums from a product."""
    ones = jnp.ones_like(magnitude)
    return roundoff.share_rounded(lambda: times(operator, ones), magnitude)


def is_refinable(operator: "Operator") -> bool:
    """Whether a square-root factor would keep more digits, and would fit in memory."""
    if not operator._keeps_digits():
        return False
    n, length = operator.shape[0], extent(operator)
    held = max(leaf.size for leaf in jax.tree.leaves(operator) if eqx.is_array(leaf))
    return n > 0 and (sizes.fits_in_reserve(n, length) or n * length <= 2 * held)


def turns_dense(operator: "Operator") -> bool:
    """Whether to drop a method that has refused what the dense one may take."""
    # A small matrix gains nothing from a careful attempt that keeps its structure.
    needed = Effort.CAREFUL if sizes.is_small(operator.shape[0]) else Effort.DENSE
    return sizes.fits_in_reserve(*operator.shape) and effort.reached(needed)


def may_be_indefinite(operator: "Operator", need: Need) -> bool:
    """Whether a method for definite matrices should give way to dense LU."""
    return (
        need is Need.INVERTIBLE and not operator.semidefinite and turns_dense(operator)
    )


def verified(operator: "Operator", need: Need, rows: Rows | None = None) -> Guard:
    """`operator.verify`, of every row unless some are given."""
    if is_diagnosing():
        require_finite_leaves(operator)
    rows = Rows(operator.shape[0]) if rows is None else rows
    return frozen(operator).verify(need, rows)


def holds(operator: "Operator", need: Need, rows: Rows | None = None) -> Truth:
    """Whether `verified` would pass."""
    return passes(lambda: verified(operator, need, rows))


def verdict(
    need: Need, symmetric: Truth | bool, semidefinite: Callable[[], Truth]
) -> Guard:
    """The guard that a `verify` returns."""
    valid = require(symmetric, NOT_SYMMETRIC)
    if need is Need.SYMMETRIC:
        return valid
    return valid * require(semidefinite(), NOT_SEMIDEFINITE)


def require_finite_leaves(operator: "Operator") -> None:
    for leaf in jax.tree.leaves(eqx.filter(operator, eqx.is_inexact_array)):
        require(jnp.isfinite(leaf), NOT_FINITE)


def seems_symmetric(operator: "Operator") -> Truth:
    """Whether it and its transpose agree on a probe, in each variable's own units."""
    n, dtype = operator.shape[0], operator.dtype
    cheap = operator._has_cheap_diagonal()
    size = operator.magnitude() if cheap else jnp.ones(n, dtype)
    unit = jnp.sqrt(roundoff.positive_or_one(size))[:, None]
    probe = roundoff.probe(n, dtype) / unit
    forward = operator.matmul(probe) / unit
    gap = forward - operator.transpose().matmul(probe) / unit
    bound = roundoff.asymmetry_leeway(dtype) * jnp.max(jnp.abs(forward), initial=cheap)
    return jnp.all(jnp.abs(gap) <= bound)


def are_few(rows: Rows) -> bool:
    """Whether a dense block of them is cheaper than any method for the whole."""
    return sizes.is_tiny(len(rows)) or sizes.is_few(len(rows), rows.size)


def has_factor(operator: "Operator") -> Truth:
    """Whether its own factorisation accepts it as semidefinite."""

    def guard() -> Guard:
        factor = factor_of(operator, Need.SEMIDEFINITE)
        return (
            factor.valid if isinstance(factor, RegularisedFactor) else factor.logdet()
        )

    return passes(guard)


def block_is_semidefinite(operator: "Operator", rows: Rows) -> Truth:
    """By a Cholesky test of the block, or by products if that is too large to hold."""
    if not sizes.fits_in_reserve(len(rows), len(rows)):
        return seems_semidefinite(operator, rows)
    return passes_cholesky(operator, rows)


def passes_cholesky(operator: "Operator", rows: Rows) -> Truth:
    """Whether the block is semidefinite, whatever its size."""
    listed = rows.listed()
    block = on_both_sides(rows.switches(), operator.block(listed, listed))
    return cholesky.is_semidefinite(block, rows.take(operator.magnitude()))


def seems_semidefinite(operator: "Operator", rows: Rows) -> Truth:
    """Whether a few products find no negative direction in the block."""
    size = rows.take(operator.magnitude())
    unit = jnp.sqrt(roundoff.positive_or_one(size))[:, None]

    def shifted(x: Columns) -> Columns:
        product = rows.take(operator.matmul(rows.spread(x / unit))) / unit
        return product + roundoff.leeway(x.dtype) * x

    return lanczos.seems_definite(shifted, roundoff.probe(len(rows), operator.dtype))
