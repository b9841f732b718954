"""Settings for the tests and the docstring examples."""

import gc
import itertools
import os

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

_tests_run = itertools.count(1)


@pytest.fixture(autouse=True)
def _few_compiled_programs():
    """Each holds hundreds of memory maps, and XLA crashes when a process runs out."""
    yield
    if next(_tests_run) % 60 == 0:
        jax.clear_caches()


@pytest.fixture
def sparse_solver(monkeypatch):
    """Small graphs, which are quick to check, reach the solver of large ones."""
    monkeypatch.setattr(sizes, "is_small_graph", lambda nodes: False)


@pytest.fixture
def without_x64():
    with jax.enable_x64(False):
        yield
