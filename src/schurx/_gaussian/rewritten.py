"""A lazy posterior whose entries come from some other form than the covariance form."""

import abc

from jaxtyping import Array, Float, PRNGKeyArray

from .._core.algebra import guarded
from .._core.factor import Columns, Vector
from .._core.operator import Operator
from .._core.restriction import principal
from .._core.rows import Rows
from .._numerics import effort
from .posterior import Posterior


class Rewritten(Posterior):
    """A posterior that each attempt may write out in another form."""

    _plain = False

    @abc.abstractmethod
    def _write(self) -> Operator | None:
        """The covariance of all the variables, or None for the covariance form."""

    def _written(self) -> Operator | None:
        def write() -> Operator | None:
            whole = self._write()
            return whole and guarded(principal(whole, self.kept), self.guard())

        return effort.once((self, Rewritten), write)

    def _reader(self) -> Operator:
        return self._written() or super()  # type: ignore[return-value]

    def matmul(self, x: Columns) -> Columns:
        return self._reader().matmul(x)

    def diagonal(self) -> Vector:
        return self._reader().diagonal()

    def magnitude(self) -> Vector:
        return self._reader().magnitude()

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        return self._reader().block(rows, columns)

    def _pairs(self, rows: Array, columns: Array) -> Vector:
        return self._reader()._pairs(rows, columns)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        return self._reader().draw(key, count)

    def root(self) -> Operator | None:
        return None
