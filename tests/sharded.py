"""Runs sharded work on every device there is, and prints what it finds as JSON.

Its arguments are `JOB,JOB,...` and, for one of several processes, `ADDRESS COUNT RANK`.
The word `explicit` among the jobs makes the mesh's axis so.
"""

import functools
import json
import math
import re
import sys

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxlib import _jax

import schurx as sx

SIZE = 1080
COLLECTIVE = re.compile(
    r"= (.*) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)"
    r"(?:-start)?\("
)


def kernel(X, length=1.0):
    return sx.KernelOperator(lambda x, z: jnp.exp(-jnp.sum((x - z) ** 2) / length), X)


def product(X, y):
    def form(length):
        result = kernel(X, length).mv(y)
        return y @ result, result

    return jax.grad(form, has_aux=True)(1.0)


def iterative(X, y):
    prior = sx.Iterative(kernel(X), rank=16)
    return (sx.observe(0 * y, prior, None, y, 0.5)[0],)


def low_rank(variances, U, y):
    cov = sx.LowRankUpdate(lx.DiagonalLinearOperator(variances), U)
    mean, posterior = sx.observe(0 * y, cov, None, y, 0.5, mask=y > 0)
    return sx.log_prob(0 * y, cov, y), mean, sx.variance(posterior)


@jax.vmap
def batch(cov, values):
    mean, posterior = sx.conditional(
        jnp.zeros(len(cov)), cov, np.arange(values.size), values
    )
    return mean, sx.variance(posterior)


def jobs(n):
    """Each job with its arrays, which all have their rows sharded."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(n, 2)), rng.normal(size=n)
    roots = rng.normal(size=(n // 10, 20, 40))
    return {
        "product": (product, X, y),
        "iterative": (iterative, X, y),
        "low_rank": (low_rank, 1 + rng.random(n), rng.normal(size=(n, 4)), y),
        "batch": (batch, roots @ roots.mT, rng.normal(size=(n // 10, 10))),
    }


def largest(types):
    """The most numbers in any of the array types in some compiled text."""
    shapes = re.findall(r"[a-z]\d+\[([\d,]+)\]", types)
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=1)


def product_bytes(sharding):
    """Memory on each device for a product and its gradient at ten million points."""
    shapes = [(10**7, 2), (10**7,)]
    arrays = [jax.ShapeDtypeStruct(each, float, sharding=sharding) for each in shapes]
    use = jax.jit(product).lower(*arrays).compile().memory_analysis()
    return (
        use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
    )


def join(address, count, rank):
    # Gloo would listen wherever the host's name points, and JAX has no option for it.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.distributed.initialize(
        address,
        int(count),
        int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )


def main(names):
    kind = AxisType.Explicit if "explicit" in names else AxisType.Auto
    mesh = Mesh(jax.devices(), ["rows"], axis_types=(kind,))
    rows = NamedSharding(mesh, PartitionSpec("rows"))
    whole = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))
    report = {"devices": jax.device_count(), "processes": jax.process_count()}
    for name in sorted(jobs(1).keys() & names):
        job, *arrays = jobs(SIZE)[name]
        placed = [
            jax.make_array_from_callback(a.shape, rows, a.__getitem__) for a in arrays
        ]
        executable = jax.jit(job).lower(*placed).compile()
        results, program = executable(*placed), executable.as_text()
        report[name] = {
            "results": [np.asarray(result).tolist() for result in whole(results)],
            "shares": [r.addressable_data(0).size / r.size for r in results if r.ndim],
            "exchange": largest(" ".join(COLLECTIVE.findall(program))),
            "held": largest(program) / max(array.size for array in arrays),
        }
    if "product" in names:
        report["memory"] = product_bytes(rows) / product_bytes(None)
    print(json.dumps(report))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    if sys.argv[2:]:
        join(*sys.argv[2:])
    main(sys.argv[1].split(","))
