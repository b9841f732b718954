"""The base of every structure."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._numerics import sizes
from .._numerics.batching import CHUNK_ENTRIES, map_chunks, proven_or
from . import general
from .arithmetic import Arithmetic
from .arrays import float_array
from .checked import checked
from .factor import Columns, Factor, Need, Scalar, Vector
from .linear_map import as_linear_map, checked_product
from .module import pytree_method
from .refusal import Guard, refuse_large_dense
from .rows import Rows
from .stored import Stored


def for_each_member(method: Callable[[Any], Array]) -> Callable[[Any], Array]:
    """Let a method that gives an array also take the batch that `vmap` returned."""

    @functools.wraps(method)
    def wrapper(self: "Operator") -> Array:
        return eqx.filter_vmap(wrapper)(self) if self.is_batched() else method(self)

    return wrapper


def _is_part(node: Any) -> bool:
    # `isinstance` is slow on an abstract class, and every call comes through here.
    return Operator in type(node).__mro__ or type(node) is Stored


@functools.cache
def _dynamic_fields(kind: type) -> list[str]:
    return [f.name for f in dataclasses.fields(kind) if not f.metadata.get("static")]


class Operator(Arithmetic):
    """A real matrix with structure. Subclass it to add a structure of your own.

    A subclass gives `shape`, `dtype`, `matmul` and `transpose`. Every other method has
    a default that is right for any matrix, to be overridden where structure helps.
    """

    _stored: Stored | None = eqx.field(default=None, kw_only=True, repr=False)
    """The factor that `factorize` keeps."""
    _ranks: tuple[int, ...] = eqx.field(
        default=(), kw_only=True, static=True, repr=False
    )
    """The number of axes that each of its own arrays had when it was made."""

    _plain: ClassVar[bool] = False
    """Whether its own methods are dense array code. See `_is_plain`."""
    _on_a_subspace: ClassVar[bool] = False
    """Whether its factor has a `nullity`."""
    _needs_lifting: ClassVar[bool] = True
    """False if it gives its own flat directions a finite variance too."""

    def __check_init__(self) -> None:
        object.__setattr__(self, "_ranks", self._parts()[0])

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """Rows and columns. Read them off the last axes, as `vmap` adds a first."""

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype:
        """float32 or float64."""

    @abc.abstractmethod
    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        """The product with a matrix of columns."""

    @abc.abstractmethod
    def transpose(self) -> "Operator":
        """The transpose."""

    def diagonal(self) -> Vector:
        """The diagonal. The default takes n products."""
        refuse_large_dense(self.shape, self.dtype, type(self).__name__)

        def chunk(index: Array) -> Array:
            return jnp.diagonal(self.block(*(Rows(size, index) for size in self.shape)))

        return map_chunks(chunk, jnp.arange(min(self.shape)), max(self.shape))

    def magnitude(self) -> Vector:
        """For each variance, the size of the terms that were summed to give it."""
        return jnp.abs(self.diagonal())

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        """Some entries, picked by index. The default takes a product a column."""
        if len(rows) < len(columns):
            return self.transpose().block(columns, rows).T

        def chunk(index: Array) -> Array:
            units = jax.nn.one_hot(index, self.shape[1], dtype=self.dtype, axis=0)
            return rows.take(self.matmul(units)).T

        return map_chunks(chunk, columns.indices(), general.extent(self)).T

    def _pairs(self, rows: Int[Array, " k"], columns: Int[Array, " k"]) -> Vector:
        """The entries at these pairs of indices. The default reads a block of each.

        Indices that are NumPy arrays are known before tracing, and may widen a pattern.
        """
        if min(self.shape) <= len(rows) and sizes.fits_in_reserve(*self.shape):
            return general.densified(self)[rows, columns]
        rows, columns = jnp.asarray(rows), jnp.asarray(columns)

        def chunk(index: Array) -> Array:
            pairs = zip(self.shape, (rows[index], columns[index]), strict=True)
            down, across = (Rows(size, some, unique=False) for size, some in pairs)
            return jnp.diagonal(self.block(down, across))

        # A block costs the square of its side, so a chunk has 64 pairs at most.
        height = max(general.extent(self), CHUNK_ENTRIES // 64)
        return map_chunks(chunk, jnp.arange(len(rows)), height)

    def submatrix(self, rows: Rows, columns: Rows) -> "Operator | None":
        """Some rows and columns by index, or None if they have no structure.

        The submatrix is principal when `rows is columns`.
        """
        return None

    def masked(self, mask: Rows) -> "Operator | None":
        """This with the identity where `mask.keep` is false, or None."""
        return None

    def scaled(self, scalar: Scalar) -> "Operator | None":
        """This times a scalar of either sign, or None for a generic wrapper."""
        return None

    def inverse(self) -> "Operator | None":
        """The inverse if it has a structure of its own, or None for a lazy one."""
        return None

    def verify(self, need: Need, rows: Rows) -> Guard:
        """Refuse unless it is `SYMMETRIC`, or `SEMIDEFINITE` too, in `rows` at least.

        The default compares two products, and tries a factorisation.
        """

        def semidefinite() -> Array:
            if self._factors_densely() or general.are_few(rows):
                return general.block_is_semidefinite(self, rows)
            # A factor may refuse a matrix that is only singular.
            return proven_or(
                general.has_factor(self), lambda: general.seems_semidefinite(self, rows)
            )

        return general.verdict(need, general.seems_symmetric(self), semidefinite)

    def factor(self, need: Need) -> Factor:
        """A factorisation that refuses values short of `need`. The default is dense."""
        return general.dense_factor(self, need)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        """Columns drawn from N(0, self). The default asks the factor."""
        if self._subtracts() and self._draws_densely():
            return general.settled_root(self).draw(key, count)
        draws = general.factor_of(self, Need.SEMIDEFINITE).draw(key, count)
        return general.dense_root(self).draw(key, count) if draws is None else draws

    def root(self) -> "Operator | None":
        """An R with `R Rᵀ = self` if it has a structure, or None for a generic one."""
        return None

    def plan(self) -> str:
        """How `factor` works and what it costs, in a line for `explain`."""
        return "dense fallback: forms the matrix and factorises it, O(n³)"

    @property
    def symmetric(self) -> bool:
        """Whether it is tagged symmetric. Tags choose methods, and are checked."""
        return self.semidefinite

    @property
    def semidefinite(self) -> bool:
        """Whether it is tagged positive semidefinite."""
        return False

    def promised(self) -> "Operator":
        """This, tagged as the covariance that a caller has passed it as."""
        return self

    def _guarded(self, valid: Guard) -> "Operator | None":
        """This, spoiled if `valid` is NaN, if that can be done without scaling it."""
        return None

    def _entrywise(self, function: Callable[[Array], Array]) -> "Operator | None":
        """A function of each entry that keeps zeros, if the result has a structure."""
        return None

    def _less_columns(self, idle: np.ndarray) -> "Operator":
        """This for vectors that are zero at these places, if that saves any work."""
        return self

    def _with_room(self, design: "Operator") -> "Operator | None":
        """A posterior that these concrete readings join at no change of its shapes."""
        return None

    def _factors_densely(self) -> bool:
        """Whether it has no factor but the default."""
        return type(self).factor is Operator.factor

    def _draws_densely(self) -> bool:
        """Whether a draw takes a dense factorisation of its own size."""
        return type(self).draw is Operator.draw and self._factors_densely()

    def _is_plain(self) -> bool:
        """Whether it is dense arrays throughout, whose methods compile quickly."""
        return self._plain and all(child._is_plain() for child in self.children())

    def _needs_care(self, shortcuts: bool) -> bool:
        """Whether a program always has a careful attempt, and gains little by another.

        A call that takes `shortcuts` gains much on dense arrays.
        """
        return any(child._needs_care(shortcuts) for child in self.children())

    def _subtracts(self) -> bool:
        """Whether it is a covariance that round-off can leave indefinite."""
        return False

    def _keeps_digits(self) -> bool:
        """Whether its products keep digits that its entries would round away."""
        return False

    def _magnitude_along(self, basis: Float[Array, "k n"]) -> Float[Array, " k"]:
        """The magnitude of `basis self basisᵀ`."""
        return jnp.sum(basis**2 * self.magnitude(), axis=1)

    def _has_cheap_diagonal(self) -> bool:
        """Whether the diagonal takes less than a product or a solve for each row."""
        own = type(self).diagonal is not Operator.diagonal
        return own and all(child._has_cheap_diagonal() for child in self.children())

    def _noise(self) -> Vector:
        """The part of the diagonal that the structure shows to be independent noise."""
        return jnp.zeros(self.shape[0], self.dtype)

    def _parts(self) -> tuple[tuple[int, ...], list["Operator"]]:
        """The ranks of its own arrays, and its children."""
        values = [getattr(self, name) for name in _dynamic_fields(type(self))]
        ranks, children = [], []
        for node in jax.tree.leaves(values, _is_part):
            if Operator in type(node).__mro__:
                children.append(node)
            elif hasattr(node, "ndim") or isinstance(node, float | int):
                ranks.append(getattr(node, "ndim", 0))
        return tuple(ranks), children

    def children(self) -> list["Operator"]:
        """The operators that this one is made of."""
        return self._parts()[1]

    def is_batched(self) -> bool:
        """Whether `vmap` returned it, with an extra leading axis on its arrays."""
        ranks, children = self._parts()
        return ranks > self._ranks or any(child.is_batched() for child in children)

    def replace(self, **changes: Any) -> Self:
        """A copy with other fields and no stored factor, made without `__init__`."""
        new = object.__new__(type(self))
        for field in dataclasses.fields(self):
            old = None if field.name == "_stored" else getattr(self, field.name)
            object.__setattr__(new, field.name, changes.pop(field.name, old))
        if changes:
            raise TypeError(f"{type(self).__name__} has no fields {sorted(changes)}.")
        Operator.__check_init__(new)
        return new

    def astype(self, dtype: DTypeLike) -> "Operator":
        """This with its floating-point arrays cast."""

        def cast(leaf: Any) -> Any:
            castable = _is_part(leaf) or eqx.is_inexact_array(leaf)
            return leaf.astype(dtype) if castable else leaf

        return jax.tree.map(cast, self, is_leaf=lambda x: x is not self and _is_part(x))

    @for_each_member
    @checked
    def as_matrix(self) -> Float[Array, "m n"]:
        """The dense matrix, whatever its size. A batch gives a stack of them."""
        matrix = general.all_entries(self)
        if self.semidefinite and self._subtracts():
            return general.settled(matrix, self.magnitude())
        return matrix

    def refuse_batch(self, name: str) -> None:
        if self.is_batched():
            raise ValueError(
                f"{name} is a batch of operators, as `vmap` returns. Use it under "
                "`jax.vmap` too."
            )

    @property
    def T(self) -> "Operator":
        self.refuse_batch("This")
        return self.transpose()

    def __repr__(self) -> str:
        rows, columns = self.shape
        lines = [f"{type(self).__name__} {rows}×{columns} {self.dtype}"]
        children = self.children()
        for child in children[:4]:
            lines += ["  " + line for line in repr(child).splitlines()]
        if len(children) > 4:
            lines.append(f"  and {len(children) - 4} more")
        return "\n".join(lines)

    @pytree_method
    def mv(self, vector: Vector) -> Float[Array, " m"]:
        """The product with a vector."""
        self.refuse_batch("This")
        vector = float_array(vector, "vector", self.dtype)
        if vector.shape != self.shape[1:]:
            raise ValueError(
                f"`vector` has shape {vector.shape}, but an operator of shape "
                f"{self.shape} needs {self.shape[1:]}."
            )
        dtype = jnp.result_type(self.dtype, vector)
        operator = self if dtype == self.dtype else self.astype(dtype)
        return as_linear_map(checked_product, operator, vector.astype(dtype))

    def in_structure(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape[1:], self.dtype)

    def out_structure(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape[:1], self.dtype)


class Wrapper(Operator):
    """An operator with the shape, dtype and symmetry of the one that it holds."""

    parent: Operator

    @property
    def shape(self) -> tuple[int, int]:
        return self.parent.shape

    @property
    def dtype(self) -> np.dtype:
        return self.parent.dtype

    @property
    def symmetric(self) -> bool:
        return self.semidefinite or self.parent.symmetric


@for_each_member
@checked
def diagonal_of(operator: Operator) -> Vector:
    return operator.diagonal()
