"""Settings for the tests and the docstring examples."""

import gc
import os
import time

import jax
import pytest

from schurx._numerics import sizes

jax.config.update("jax_enable_x64", True)
# Test programs are tiny, so nearly all their time goes into tracing and compiling.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000)
_flags = [os.environ.get("XLA_FLAGS", ""), "--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__[:2] == (0, 10):
    _flags.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join(_flags)

_cleared = [time.monotonic()]


@pytest.fixture(autouse=True)
def _few_compiled_programs():
    """Each holds hundreds of memory maps, and XLA crashes when a process runs out.

    They pile up with the time spent compiling, whatever the number of tests.
    """
    yield
    if time.monotonic() - _cleared[0] > 90:
        jax.clear_caches()
        gc.collect()
        _cleared[0] = time.monotonic()


@pytest.fixture
def sparse_solver(monkeypatch):
    """Small graphs, which are quick to check, reach the solver of large ones."""
    monkeypatch.setattr(sizes, "is_small_graph", lambda nodes: False)


@pytest.fixture
def without_x64():
    with jax.enable_x64(False):
        yield
