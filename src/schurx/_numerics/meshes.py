"""Calls on arrays whose types say how they lie on a mesh.

Under `shard_map` and with explicit axes, those types must agree in every loop and
solve. They are set aside for the length of a call, so no other code knows of them.
"""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import (
    AbstractMesh,
    AxisType,
    Mesh,
    NamedSharding,
    PartitionSpec,
    reshard,
    use_abstract_mesh,
)
from jaxtyping import Array

from .arguments import Arrays, in_axes
from .deferred import Batch, Manner, deferred

T = TypeVar("T")
Run = Callable[[Arrays], tuple[Arrays, T]]


def on_any_mesh(run: Run[T], arrays: Arrays, traced: bool) -> tuple[Arrays, T]:
    """`run(arrays)`, whose second result holds no array.

    A result that is as long as some sharded rows is sharded as they are.
    """
    types = [x for x in map(jax.typeof, arrays) if not x.sharding.mesh.empty]
    axes = frozenset().union(*(x.manual_axis_type.varying for x in types))
    if not axes and not any(x.sharding.mesh.explicit_axes for x in types):
        return run(arrays)
    mesh = max(
        (x.sharding.mesh for x in types), key=lambda mesh: len(mesh.explicit_axes)
    )
    automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    rows = {x.shape[0]: x.sharding.spec[0] for x in types if any(x.sharding.spec[:1])}

    def varying(x: Array) -> Array:
        missing = axes - jax.typeof(x).manual_axis_type.varying
        return lax.pcast(x, tuple(missing), to="varying")

    def placed(x: Array) -> Array:
        spec = _spec_of(x, rows)
        return varying(
            reshard(x, NamedSharding(mesh, spec)) if mesh.explicit_axes else x
        )

    if not traced:
        return _at_once(run, arrays, automatic.axis_types, rows)
    manner = _Plainly((), automatic)
    # An enclosing `vmap` may hold an explicit axis, and then no `shard_map` can.
    with use_abstract_mesh(AbstractMesh((), ()) if mesh.explicit_axes else mesh):
        plain = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
        results, rest = jax.eval_shape(run, plain)
    blank = [placed(jnp.zeros(x.shape, x.dtype)) for x in results]
    given = list(map(varying, arrays))
    return deferred(lambda xs: run(xs)[0], manner, jnp.array(True), given, blank), rest


def _spec_of(result: Array, rows: dict) -> PartitionSpec:
    return PartitionSpec(*map(rows.get, result.shape[:1]))


def _at_once(
    run: Run[T], arrays: Arrays, automatic: tuple, rows: dict
) -> tuple[Arrays, T]:
    """Concrete arrays change their type of axis where they lie."""
    shardings = [getattr(x, "sharding", None) for x in arrays]
    mesh = next(x.mesh for x in shardings if isinstance(x, NamedSharding))
    relaxed = Mesh(mesh.devices, mesh.axis_names, automatic)
    given = [
        jax.device_put(x, NamedSharding(relaxed, own.spec))
        if isinstance(own, NamedSharding)
        else x
        for x, own in zip(arrays, shardings, strict=True)
    ]
    with jax.set_mesh(relaxed):
        results, rest = run(given)
    specs = [_spec_of(x, rows) for x in results]
    return jax.device_put(list(results), [NamedSharding(mesh, x) for x in specs]), rest


@dataclasses.dataclass(frozen=True)
class _Plainly(Manner):
    """A deferred function is traced with plain types, and so are its derivatives."""

    mesh: AbstractMesh

    def context(self) -> AbstractContextManager:
        return use_abstract_mesh(self.mesh)

    def batch(self, batch: Batch) -> tuple[Arrays, Sequence[int]]:
        stacked = jax.vmap(lambda *xs: xs[1 + batch.arity :], in_axes(batch.batched))
        like = stacked(*batch.operands)
        needed, together = batch.operands[0], batch.together
        return deferred(
            lambda xs: together(*xs), self, needed, batch.operands, like
        ), ()
