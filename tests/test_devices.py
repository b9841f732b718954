"""Sharded rows, on virtual CPU devices and across real processes."""

import functools
import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import sharded
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal
from support import assert_close, dense_observe

JOBS = ["product", "iterative", "low_rank", "batch"]


def launch(folder, devices, *commands):
    """Run a worker for each list of arguments, and give their reports."""
    environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    # Files, since a full pipe would stall one worker while the other waits for it.
    outputs = [folder / f"{rank}.txt" for rank in range(len(commands))]
    workers = []
    try:
        for arguments, output in zip(commands, outputs, strict=True):
            command = [sys.executable, sharded.__file__, *arguments]
            with output.open("w") as file:
                workers.append(subprocess.Popen(command, env=environment, stdout=file))
        assert [worker.wait(timeout=400) for worker in workers] == [0] * len(workers)
    finally:
        for worker in workers:
            worker.kill()
    return [json.loads(output.read_text().splitlines()[-1]) for output in outputs]


@functools.cache
def dense_answer(name):
    _, *arrays = sharded.jobs(sharded.SIZE)[name]
    y, identity = arrays[-1], np.eye(sharded.SIZE)
    if name == "batch":
        parts = [
            dense_observe(np.zeros(20), cov, np.eye(10, 20), values, 0)
            for cov, values in zip(*arrays, strict=True)
        ]
        return [p[0][10:] for p in parts], [np.diag(p[1])[10:] for p in parts]
    if name == "low_rank":
        cov, seen = np.diag(arrays[0]) + arrays[1] @ arrays[1].T, y > 0
        noise = 0.5 * np.eye(seen.sum())
        mean, posterior, _ = dense_observe(0 * y, cov, identity[seen], y[seen], noise)
        density = multivariate_normal.logpdf(y, cov=cov)
        return density, mean, np.diag(posterior)
    squares = cdist(arrays[0], arrays[0], "sqeuclidean")
    K = np.exp(-squares)
    if name == "product":
        return y @ (K * squares) @ y, K @ y
    return (K @ np.linalg.solve(K + 0.5 * identity, y),)


def assert_right_and_sharded(report, name):
    assert_close(tuple(report[name]["results"]), dense_answer(name), 1e-8)
    assert set(report[name]["shares"]) == {1 / report["devices"]}
    # No collective moves more than one block of points, and a batch needs none.
    assert report[name]["exchange"] <= (1 if name == "batch" else 768)
    # A kernel's tiles outweigh its inputs at this size.
    if name in ("low_rank", "batch"):
        assert report[name]["held"] < 1.1 / report["devices"]


def test_four_virtual_devices(tmp_path):
    (report,) = launch(tmp_path, 4, [",".join(JOBS)])
    assert report["devices"] == 4
    for name in JOBS:
        assert_right_and_sharded(report, name)
    assert report["memory"] < 0.3


@pytest.mark.exhaustive
def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    names = ["iterative", "low_rank", "batch"]
    for report in launch(
        tmp_path, 1, *([",".join(names), address, "2", rank] for rank in "01")
    ):
        assert report["devices"] == report["processes"] == 2
        for name in names:
            assert_right_and_sharded(report, name)


@pytest.mark.exhaustive
def test_an_explicit_axis(tmp_path):
    names = ["iterative", "low_rank", "batch"]
    (report,) = launch(tmp_path, 4, [",".join(["explicit", *names])])
    for name in names:
        assert_right_and_sharded(report, name)
