"""The rule tables: what a pair of structures can do better than the general method."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[[Any, Any], Any])


class _Rule(NamedTuple):
    priority: int
    left: Any
    right: Any
    function: Callable[[Any, Any], Any]


class Rules:
    """Rules on two arguments, tried by falling priority and then newest first.

    A rule returns None to pass its turn.
    """

    def __init__(self, *, commutative: bool = False) -> None:
        self._commutative = commutative
        self._rules: list[_Rule] = []

    def register(
        self, left: Any, right: Any = object, *, priority: int = 0
    ) -> Callable[[F], F]:
        """Decorate a function as the rule for these two types."""

        def decorator(function: F) -> F:
            self._rules.insert(0, _Rule(priority, left, right, function))
            self._rules.sort(key=lambda rule: -rule.priority)
            return function

        return decorator

    def __call__(self, first: Any, second: Any) -> Any:
        """The result of the first rule that applies, or None."""
        orders = [(first, second), (second, first)][: 1 + self._commutative]
        for rule in self._rules:
            for a, b in orders:
                if isinstance(a, rule.left) and isinstance(b, rule.right):
                    result = rule.function(a, b)
                    if result is not None:
                        return result
        return None


sums = Rules(commutative=True)
"""`(A, B)` to the operator `A + B`."""

products = Rules()
"""`(A, B)` to the operator `A B`."""

congruences = Rules()
"""`(J, cov)` to the operator `J cov Jᵀ`."""

updates = Rules()
"""`(prior covariance, Evidence)` to an `Update`, where the pair has a closed form."""

divergences = Rules()
"""`(P, Q)` to KL(N(0, P) ‖ N(0, Q))."""

solve_traces = Rules()
"""`(A, B)` to `tr(A⁻¹ B)`, for a definite A and a symmetric B."""

# The rest are internal. Through them, a layer calls code that it may not import.

improper_updates = Rules()
"""As `updates`, in place of the covariance form, for a flat prior."""

conversions = Rules()
"""`(lineax operator, None)` to the same as an `Operator`."""

flattenings = Rules()
"""`(A, None)` to one sparse matrix, where that is the better to factorise."""

fixed_rows = Rules()
"""`(cov, None)` to the same with concrete indices in a sparsity pattern."""

stacks = Rules()
"""`(A, B)` to A above B, where that needs no dense array."""

inverse_pairs = Rules()
"""`(Inverse, (rows, columns))` to entries of its free precision's inverse."""

roots = Rules()
"""`(cov, None)` to a root, where it has none of its own."""

posterior_roots = Rules()
"""`(prior covariance, posterior)` to a root with few columns."""

variances = Rules()
"""`(prior covariance, request)` to many posterior variances at once."""

square_roots = Rules()
"""`(A, Need)` to the dense factor of a careful attempt."""
