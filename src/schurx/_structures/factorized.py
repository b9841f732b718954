"""An operator that carries its factorisation."""

from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from .._core import rules
from .._core.algebra import add, congruence, scale
from .._core.evidence import Evidence, Update
from .._core.factor import Columns, Factor, Need, Scalar, Vector
from .._core.operator import Operator, Wrapper
from .._core.restriction import submatrix
from .._core.selection import Mask, Selection


class Factorized(Wrapper):
    """`parent` with its factor. Whatever changes the matrix starts from `parent`."""

    stored: Factor

    @property
    def semidefinite(self) -> bool:
        return True

    def matmul(self, x: Columns) -> Columns:
        return self.parent.matmul(x)

    def transpose(self) -> Operator:
        return self

    def diagonal(self) -> Vector:
        return self.parent.diagonal()

    def magnitude(self) -> Vector:
        return self.parent.magnitude()

    def block(self, rows: Selection, columns: Selection) -> Float[Array, "r c"]:
        return self.parent.block(rows, columns)

    def submatrix(self, rows: Selection, columns: Selection) -> Operator:
        return submatrix(self.parent, rows, columns)

    def masked(self, mask: Mask) -> Operator | None:
        return self.parent.masked(mask)

    def scaled(self, scalar: Scalar) -> Operator:
        return scale(self.parent, scalar)

    def astype(self, dtype: DTypeLike) -> Operator:
        # The stored factor has only the old precision.
        return self.parent.astype(dtype)

    def factor(self, need: Need) -> Factor:
        return self.stored if need is Need.SEMIDEFINITE else self.stored.definite()

    def stored_factor(self) -> Factor:
        return self.stored

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        draws = self.stored.draw(key, count)
        return self.parent.draw(key, count) if draws is None else draws

    def plan(self) -> str:
        return f"reuses a stored factor ({self.parent.plan()})"


def unwrapped(operator: Operator) -> Operator:
    return operator.parent if isinstance(operator, Factorized) else operator


@rules.sums.register(Factorized, Operator, priority=-1)
def _add(a: Factorized, b: Operator) -> Operator:
    return add(a.parent, b)


@rules.congruences.register(Operator, Factorized, priority=15)
def _transform(transform: Operator, cov: Factorized) -> Operator:
    return congruence(transform, cov.parent)


@rules.updates.register(Factorized, priority=50)
def _update(prior: Factorized, evidence: Evidence) -> Update:
    return rules.updates(prior.parent, evidence)


@rules.divergences.register(Factorized, Operator, priority=50)
@rules.divergences.register(Operator, Factorized, priority=50)
def _divergence(p: Operator, q: Operator) -> Scalar | None:
    return rules.divergences(unwrapped(p), unwrapped(q))
