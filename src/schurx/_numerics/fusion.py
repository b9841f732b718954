"""Small programs as single CPU kernels.

XLA launches each fused operation on its own, and for small blocks the launches cost
ten times the arithmetic. It can emit a whole call as one kernel instead, as it does for
tiny loops. That is no public promise, and XLA aborts on a call that it cannot emit, so
we ask only on releases that we test and for programs of known, plain operations.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, jaxprs_in_params

from .batching import specialized
from .dense import SMALL

T = TypeVar("T")

_NEWEST_TESTED = (0, 12)
# XLA hands larger arrays to threads and libraries, which such a kernel cannot call.
_MOST_ENTRIES = 1024
_SHORTEST_SCAN = 64
_PLAIN_PRIMITIVES = frozenset(
    """
    abs add and broadcast_in_dim concatenate cond convert_element_type copy
    custom_jvp_call custom_linear_solve custom_vmap_call div dynamic_slice
    dynamic_update_slice eq gather ge gt integer_pow iota is_finite jit le log lt max
    min mul ne neg not or pad pow reduce_and reduce_max reduce_min reduce_or
    reduce_sum reshape rev rsqrt select_n slice split sqrt square squeeze stack
    stop_gradient sub transpose unstack unvmap_any while
    """.split()  # noqa: SIM905
)


def _is_plain(jaxpr: Jaxpr) -> bool:
    return all(
        equation.primitive.name in _PLAIN_PRIMITIVES
        and all(size <= _MOST_ENTRIES for size in _entries(equation.outvars))
        and all(map(_is_plain, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _entries(variables: Any) -> list[int]:
    return [variable.aval.size for variable in variables]


def _sizes(args: Any) -> list[int]:
    return [size for leaf in jax.tree.leaves(args) for size in jnp.shape(leaf)]


def call_fused_if_small(function: Callable[..., T], *args: Any) -> T:
    small = max(_sizes(args), default=0) <= SMALL
    return (as_one_kernel(function) if small else function)(*args)


def as_one_kernel(function: Callable[..., T]) -> Callable[..., T]:
    """Run a function of arrays as one kernel where that is safe.

    Batches and derivatives use the ordinary function, and are compiled as usual.
    """
    compiled = jax.jit(function)
    fused = _marked(_reading_every_argument(compiled), compiled)
    return lambda *args: (fused if _is_safe(compiled, *args) else compiled)(*args)


def scan_as_one_kernel(
    step: Callable[[Any, Any], tuple[Any, T]],
    start: Any,
    inputs: Any,
    *,
    like: T,
    reverse: bool = False,
) -> T:
    """The outputs of `lax.scan`, from one kernel if a single step would be safe as one.

    The outputs must depend on `start` and on every input. `like` gives arrays of their
    shapes, which are copied and written over.
    """
    length = len(jax.tree.leaves(inputs)[0])

    def at(index: Any, arrays: Any) -> Any:
        return jax.tree.map(
            lambda x: lax.dynamic_index_in_dim(
                x, index, 0, False, allow_negative_indices=False
            ),
            arrays,
        )

    def plain(start: Any, inputs: Any, blank: Any = None) -> T:
        return lax.scan(step, start, inputs, reverse=reverse)[1]

    # The kernel is a bare loop, like those XLA fuses itself. It cannot fill its
    # outputs with zeros first, because XLA would split that between threads.
    def loop(start: Any, inputs: Any, blank: T) -> T:
        def advance(count: Any, state: tuple) -> tuple:
            index = length - 1 - count if reverse else count
            carry, output = step(state[0], at(index, inputs))
            return carry, jax.tree.map(
                lambda all_, one: lax.dynamic_update_index_in_dim(
                    all_, one, index, 0, allow_negative_indices=False
                ),
                state[1],
                output,
            )

        return lax.fori_loop(0, length, advance, (start, blank))[1]

    # XLA unrolls a very short loop, and may then find an argument unused.
    if length < _SHORTEST_SCAN or not _is_safe(jax.jit(step), start, at(0, inputs)):
        return plain(start, inputs)
    return _marked(loop, plain)(start, inputs, like)


def _is_safe(compiled: Any, *args: Any) -> bool:
    return (
        jax.__version_info__[:2] <= _NEWEST_TESTED
        and jax.default_backend() == "cpu"
        and jax.device_count() == 1
        and all(_sizes(args))
        and _is_plain(compiled.trace(*args).jaxpr.jaxpr)
    )


def _reading_every_argument(function: Callable[..., T]) -> Callable[..., T]:
    def body(*args: Any) -> T:
        # XLA aborts on a kernel with an unused argument, so each result reads them all.
        corners = [jnp.ravel(leaf)[0].astype(float) for leaf in jax.tree.leaves(args)]
        total = sum(corners, jnp.zeros(()))
        never = (total > 0) & (total < 0)
        result = function(*args)
        return jax.tree.map(lambda x: lax.select(never, jnp.zeros_like(x), x), result)

    return body


def _marked(kernel: Callable[..., T], ordinary: Callable[..., T]) -> Callable[..., T]:
    def marked(*args: Any) -> T:
        result = jax.jit(kernel)(*args)
        return set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")

    return specialized(ordinary, single=marked)
