"""Run the benchmarks, print a table, and save it: `python -m benchmarks [name ...]`."""

import argparse
import dataclasses
import importlib
import importlib.metadata
import json
import platform

import cpuinfo
import jax
import threadpoolctl

from .harness import in_pytorch
from .report import RESULTS, SUITES, table, write_page

PACKAGES = (
    "jax",
    "numpy",
    "scipy",
    "numpyro",
    "tinygp",
    "scikit-learn",
    "celerite2",
    "dynamax",
    "statsmodels",
    "sparsax",
    "cola-ml",
)


def machine():
    processor, pools = cpuinfo.get_cpu_info(), threadpoolctl.threadpool_info()
    kernels = {pool["architecture"] for pool in pools if "architecture" in pool}
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    return {
        "hardware": f"{processor['brand_raw']}, {processor['count']} cores",
        "device": jax.devices()[0].device_kind,
        "OpenBLAS kernel": ", ".join(sorted(kernels)),
        "Python": platform.python_version(),
        **{name: installed[name] for name in PACKAGES if name in installed},
        **in_pytorch("versions")[0],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--seed", type=int, default=4242, help="for the everyday sizes")
    arguments = parser.parse_args()
    for name in arguments.names or SUITES:
        suite = importlib.import_module(f"{__package__}.{name}")
        options = {"seed": arguments.seed} if name == "everyday" else {}
        rows = list(suite.run(**options))
        print(f"\n{SUITES[name]}\n\n{table(rows)}", flush=True)
        record = {
            "machine": machine(),
            **options,
            "rows": [dataclasses.asdict(row) for row in rows],
        }
        RESULTS.mkdir(exist_ok=True)
        (RESULTS / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
        write_page()


if __name__ == "__main__":
    main()
