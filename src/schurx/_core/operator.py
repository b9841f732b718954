"""The base of every structure, and its standing as a lineax operator."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from .._numerics import roundoff
from .._numerics.batching import map_chunks
from . import rules
from .dense_factor import LUFactor, symmetric_factor
from .factor import NOT_SYMMETRIC, Columns, Factor, Need, Scalar, Vector
from .refusal import checked, refuse_large_dense, require
from .selection import Mask, Selection

NEGATIVE_VARIANCE = (
    "A variance is NaN or negative beyond round-off, so the covariance is not "
    "positive semidefinite."
)


def for_each_member(method: Callable[[Any], Array]) -> Callable[[Any], Array]:
    """Let a method that gives an array also take the batch that `vmap` returned."""

    @functools.wraps(method)
    def wrapper(self: "Operator") -> Array:
        return eqx.filter_vmap(wrapper)(self) if self.is_batched() else method(self)

    return wrapper


class Operator(lx.AbstractLinearOperator):
    """A real matrix with structure. Subclass it to add a structure of your own.

    A subclass gives `shape`, `dtype`, `matmul` and `transpose`, and `is_batched` if it
    holds arrays of its own. Every other method has a default that is right for any
    matrix, to be overridden where structure helps.
    """

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""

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

    @property
    def symmetric(self) -> bool:
        """Whether the structure alone, whatever its values, makes it symmetric."""
        return self.semidefinite

    @property
    def semidefinite(self) -> bool:
        """Whether it is declared positive semidefinite. Never depends on values."""
        return False

    def diagonal(self) -> Vector:
        """The diagonal. The default takes n products."""
        refuse_large_dense(self.shape, self.dtype, type(self).__name__)

        def chunk(index: Array) -> Array:
            some = Selection(index, self.shape[0]), Selection(index, self.shape[1])
            return jnp.diagonal(self.block(*some))

        return map_chunks(chunk, jnp.arange(min(self.shape)), max(self.shape))

    def magnitude(self) -> Vector:
        """For each variance, the size of the terms that were summed to give it."""
        return jnp.abs(self.diagonal())

    def variance(self) -> Vector:
        """The diagonal of a covariance, with round-off below zero removed."""
        return clip_variance(self.diagonal(), self.magnitude())

    def block(self, rows: Selection, columns: Selection) -> Float[Array, "r c"]:
        """Some entries, as an array. The default takes a product for each column."""
        if len(rows) < len(columns):
            return self.transpose().block(columns, rows).T

        def chunk(index: Array) -> Array:
            units = jax.nn.one_hot(index, self.shape[1], dtype=self.dtype, axis=0)
            return rows.take(self.matmul(units)).T

        return map_chunks(chunk, columns.indices(), max(self.shape)).T

    @for_each_member
    @checked
    def as_matrix(self) -> Float[Array, "m n"]:
        """The dense matrix, whatever its size. A batch gives a stack of them."""
        rows, columns = (Selection(None, size) for size in self.shape)
        return self.block(rows, rows if len(rows) == len(columns) else columns)

    def densified(self) -> Float[Array, "m n"]:
        """The dense matrix for a fallback, which is refused past 8 GiB."""
        refuse_large_dense(self.shape, self.dtype, type(self).__name__)
        return self.as_matrix()

    def factor(self, need: Need) -> Factor:
        """A factorisation that refuses values short of `need`. The default is dense."""
        matrix = self.densified()
        if need is Need.INVERTIBLE and not self.semidefinite:
            return LUFactor.of(matrix)
        return symmetric_factor(matrix, self.magnitude(), need)

    def stored_factor(self) -> Factor:
        """The factor that `factorize` keeps."""
        return self.factor(Need.DEFINITE)

    def density(self) -> tuple[Factor, Scalar | int]:
        """The factor that a density uses, and how many dimensions its support lacks."""
        return self.factor(Need.DEFINITE), 0

    def logdet(self) -> Scalar:
        """The log-determinant of a definite matrix."""
        return self.factor(Need.DEFINITE).logdet()

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        """Columns drawn from N(0, self)."""
        draws = self.factor(Need.SEMIDEFINITE).draw(key, count)
        if draws is None:
            factor = symmetric_factor(
                self.densified(), self.magnitude(), Need.SEMIDEFINITE
            )
            return factor.draw(key, count)
        return draws

    def verify_symmetric(self, rows: Selection | None = None) -> Scalar | float:
        """Refuse asymmetry, in `rows` at least. For calls that do not factorise."""
        if self.symmetric:
            return 1.0
        probe = roundoff.probe(self.shape[0], self.dtype)
        forward, backward = self.matmul(probe), self.transpose().matmul(probe)
        size = jnp.max(jnp.abs(forward), initial=0)
        bound = roundoff.asymmetry_leeway(self.dtype) * size
        return require(jnp.abs(forward - backward) <= bound, NOT_SYMMETRIC)

    def submatrix(self, rows: Selection, columns: Selection) -> "Operator | None":
        """Some rows and columns, or None if they have no structure of their own.

        The submatrix is principal when `rows is columns`.
        """
        return None

    def masked(self, mask: Mask) -> "Operator | None":
        """This with the identity in its masked-out rows and columns, or None."""
        return None

    def scaled(self, scalar: Scalar) -> "Operator | None":
        """This times a scalar of either sign, or None for a generic wrapper."""
        return None

    def inverse(self) -> "Operator | None":
        """The inverse if it has a structure of its own, or None for a lazy one."""
        return None

    def promised(self) -> "Operator":
        """This, once a caller has passed it as a covariance."""
        return self

    def astype(self, dtype: DTypeLike) -> "Operator":
        """This with its floating-point arrays cast."""

        def is_child(node: Any) -> bool:
            return node is not self and isinstance(node, Operator)

        def cast(leaf: Any) -> Any:
            castable = is_child(leaf) or eqx.is_inexact_array(leaf)
            return leaf.astype(dtype) if castable else leaf

        return jax.tree.map(cast, self, is_leaf=is_child)

    def plan(self) -> str:
        """How `factor` works and what it costs, in a line for `explain`."""
        return "dense fallback: forms the matrix and factorises it, O(n³)"

    def children(self) -> list["Operator"]:
        """The operators that this one is made of."""
        fields = [getattr(self, field.name) for field in dataclasses.fields(self)]
        nodes = jax.tree.leaves(fields, lambda x: isinstance(x, Operator | Factor))
        return [node for node in nodes if isinstance(node, Operator)]

    def is_batched(self) -> bool:
        """Whether `vmap` returned it, with an extra leading axis on its arrays."""
        return any(child.is_batched() for child in self.children())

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

    # NumPy then leaves `number * operator` and `array + operator` to us.
    __array_ufunc__ = None

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("An operator is lazy. Call `.as_matrix()` for its entries.")

    def __add__(self, other: Any) -> lx.AbstractLinearOperator:
        if isinstance(other, lx.AbstractLinearOperator):
            return super().__add__(other)
        if np.shape(other) != self.shape:
            raise ValueError(
                f"Cannot add shape {np.shape(other)} to an operator of shape "
                f"{self.shape}. For a variance on the diagonal, use `add_noise`."
            )
        self.refuse_batch("This")
        return rules.sums(self, jnp.asarray(other, self.dtype))

    __radd__ = __add__

    def __sub__(self, other: Any) -> lx.AbstractLinearOperator:
        return self + -other

    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, lx.AbstractLinearOperator):
            return super().__matmul__(other)
        columns = jnp.asarray(other)
        return (
            jax.vmap(self.mv, 1, 1)(columns) if columns.ndim == 2 else self.mv(columns)
        )

    def __repr__(self) -> str:
        rows, columns = self.shape
        lines = [f"{type(self).__name__} {rows}×{columns} {self.dtype}"]
        children = self.children()
        for child in children[:4]:
            lines += ["  " + line for line in repr(child).splitlines()]
        if len(children) > 4:
            lines.append(f"  and {len(children) - 4} more")
        return "\n".join(lines)

    def mv(self, vector: Vector) -> Float[Array, " m"]:
        """The product with a vector."""
        self.refuse_batch("This")
        vector = jnp.asarray(vector)
        if vector.shape != self.shape[1:]:
            raise ValueError(
                f"`vector` has shape {vector.shape}, but an operator of shape "
                f"{self.shape} needs {self.shape[1:]}."
            )
        dtype = jnp.result_type(self.dtype, vector)
        operator = self if dtype == self.dtype else self.astype(dtype)
        return _product(operator, vector.astype(dtype))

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


@eqx.filter_jit
def _product(operator: Operator, vector: Vector) -> Float[Array, " m"]:
    return operator.matmul(vector[:, None])[:, 0]


def clip_variance(variances: Vector, magnitude: Vector) -> Vector:
    """Raise round-off below zero to zero, and refuse anything lower."""
    floor = -roundoff.leeway(variances.dtype) * magnitude
    valid = require(variances >= floor, NEGATIVE_VARIANCE)
    # The derivative is that of the true variance, which only rounding made negative.
    return valid * (variances - jax.lax.stop_gradient(jnp.minimum(variances, 0)))


def _tridiagonal(operator: Operator) -> tuple[Array, Array, Array]:
    matrix = operator.densified()
    return jnp.diagonal(matrix), jnp.diagonal(matrix, -1), jnp.diagonal(matrix, 1)


for _unchanged in (lx.linearise, lx.materialise, lx.conj):
    _unchanged.register(Operator, lambda operator: operator)
for _unclaimed in (
    lx.is_diagonal,
    lx.is_tridiagonal,
    lx.is_lower_triangular,
    lx.is_upper_triangular,
    lx.has_unit_diagonal,
    lx.is_negative_semidefinite,
):
    _unclaimed.register(Operator, lambda operator: False)
lx.is_symmetric.register(Operator, lambda operator: operator.symmetric)
lx.is_positive_semidefinite.register(Operator, lambda operator: operator.semidefinite)
lx.diagonal.register(Operator, for_each_member(lambda A: A.diagonal()))
lx.tridiagonal.register(Operator, _tridiagonal)
