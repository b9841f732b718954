"""Execute the notebooks afresh, failing on any error, warning or output to stderr."""

import argparse
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from traitlets.config import Config

HERE = Path(__file__).resolve().parent
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def complaints(notebook):
    """What the cells wrote to stderr, and any warning that they printed."""
    return [
        f"In [{cell.execution_count}] wrote to {output.name}:\n{output.text}"
        for cell in notebook.cells
        for output in cell.get("outputs", [])
        if output.output_type == "stream"
        and (output.name == "stderr" or re.search(r"Warning:|WARNING", output.text))
    ]


def execute(path, check):
    """Run one notebook in its folder; return the seconds taken and what went wrong."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook,
        config=Config({"KernelManager": {"transport_encryption": "auto"}}),
        kernel_name="python3",
        timeout=600,
        startup_timeout=300,
        record_timing=False,
        store_widget_state=False,
        coalesce_streams=True,
        resources={"metadata": {"path": path.parent}},
    )
    start = time.perf_counter()
    try:
        client.execute()
        problems = complaints(notebook)
    except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
        problems = [str(error)]
    seconds = time.perf_counter() - start
    if not problems and not check:
        # A widget dies with its kernel, and its stored view would show as an error.
        for cell in notebook.cells:
            for output in cell.get("outputs", []):
                output.get("data", {}).pop(WIDGET_VIEW, None)
        nbformat.write(notebook, path)
    return seconds, problems


def find_notebook(name):
    """The notebook at a path, or the one of that name in this folder."""
    for path in (Path(name), HERE / Path(name).with_suffix(".ipynb")):
        if path.suffix == ".ipynb" and path.is_file():
            return path.resolve()
    raise argparse.ArgumentTypeError(f"there is no notebook {name!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "notebooks", nargs="*", type=find_notebook, help="names or paths (default: all)"
    )
    parser.add_argument(
        "--check", action="store_true", help="do not store the new outputs"
    )
    args = parser.parse_args()
    paths = args.notebooks or sorted(HERE.glob("*.ipynb"))
    failed = False
    with ProcessPoolExecutor(max_workers=2) as pool:
        results = pool.map(partial(execute, check=args.check), paths)
        for path, (seconds, problems) in zip(paths, results, strict=True):
            verdict = "FAILED" if problems else "ok"
            line = f"{path.name:<30}{seconds:6.1f} s  {verdict}"
            print(line, *problems, sep="\n", flush=True)
            failed |= bool(problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
