"""The benchmark page and its chart, made from the saved results."""

import importlib
import json
from pathlib import Path

from matplotlib.figure import Figure

from .harness import Row

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"
SUITES = {
    "everyday": "Everyday calls",
    "dense": "Dense matrices",
    "kriging": "Prediction, validation and design",
    "filters": "A Kalman filter",
    "chains": "State-space models",
    "low_rank": "Low rank",
    "sparse": "Sparse precisions",
    "latent": "Latent Gaussian models",
    "laplace": "Counts on a grid",
    "grids": "Grids, chains and Toeplitz matrices",
    "matrix_free": "Matrix-free",
}
INTRODUCTION = """# Benchmarks

`make bench` measures these figures and writes this page; `make bench SUITES=dense`
runs one part. Work is in float64 unless a section says otherwise. Rivals run side by
side, and their answers are checked against each other. PyTorch has an environment of
its own. Times are medians and leave out compilation, which has its own column. They are
from a shared virtual machine, where ratios move by a fifth from run to run, and up to
twofold for a single cell or for work that maps gigabytes. No figure is from a GPU.

![Each figure against its target](images/benchmarks.png)
"""


def amount(value, unit):
    if value is None:
        return ""
    if unit == "s" and value < 1:
        return f"{value * 1e3:.3g} ms"
    return f"{value:.3g} {unit}"


def phrase(row, number):
    if row.theirs is None:
        return amount(number, row.unit)
    return f"{number:.3g}× " + ("as fast" if row.kind == "faster" else "its time")


def table(rows):
    lines = [
        "| Work | schurx | Peer | Result | Target | Compile |",
        "|---|---|---|---|---|---|",
    ]
    for row in (row for row in rows if row.cell is None):
        peer = f"{row.peer}: {amount(row.theirs, row.unit)}" if row.peer else ""
        target = ""
        if row.target is not None:
            bound = "≥" if row.kind == "faster" else "≤"
            goal = f"{row.target:g}×" if row.theirs else amount(row.target, row.unit)
            target = f"{bound} {goal}: {'met' if row.margin >= 1 else '**missed**'}"
        result = phrase(row, row.figure) if row.theirs else ""
        cells = row.work, amount(row.ours, row.unit), peer, result, target
        lines.append(f"| {' | '.join(cells)} | {amount(row.compile_seconds, 's')} |")
    return "\n".join(lines)


def chart(rows):
    """One line for each target."""
    rows = [row for row in rows if row.target is not None]
    figure = Figure(figsize=(10, 1 + len(rows) / 6), layout="constrained")
    axes = figure.subplots()
    names = [f"{row.work} ({row.peer or row.unit})".replace("`", "") for row in rows]
    margins = [row.margin for row in rows]
    colors = ["#2a7f62" if margin >= 1 else "#c8442f" for margin in margins]
    axes.scatter(margins, names, c=colors, zorder=2)
    axes.set(xscale="log", xlabel="Margin over the target (1 = just met)")
    axes.set_xticks(
        [1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8], ["⅛", "¼", "½", "1", "2", "4", "8"]
    )
    axes.minorticks_off()
    axes.tick_params(axis="y", labelsize=8)
    axes.margins(y=0.02)
    axes.invert_yaxis()
    axes.grid(axis="y", linewidth=0.3)
    axes.axvline(1, color="black", linewidth=0.8)
    figure.savefig(DOCS / "images" / "benchmarks.png", dpi=110)


def chart_of_cells(rows):
    """The ratio in each cell against its size, with a panel for each way of running."""
    ways = list(dict.fromkeys(row.cell["way"] for row in rows))
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    panels = figure.subplots(1, len(ways), sharey=True)
    for axes, way in zip(panels, ways, strict=True):
        for dtype, marker in (("float64", "o"), ("float32", "^")):
            some = [r for r in rows if r.cell["way"] == way and r.work.endswith(dtype)]
            sizes, ratios = [r.cell["size"] for r in some], [r.figure for r in some]
            axes.scatter(sizes, ratios, s=16, marker=marker, label=dtype)
        axes.set(xscale="log", yscale="log", title=way, xlabel="Variables")
        low, high = axes.get_xlim()
        marks = [size for size in (3, 10, 30, 100, 1000) if low <= size <= high]
        axes.set_xticks(marks, marks)
        axes.minorticks_off()
        axes.axhline(1, color="black", linewidth=0.8)
    ticks = [1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8]
    panels[0].set_yticks(ticks, ["⅛", "¼", "½", "1", "2", "4", "8"])
    panels[0].set_ylabel("Times as fast as the best peer")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(DOCS / "images" / "everyday.png", dpi=110)


def write_page():
    sections, everything, machines = [INTRODUCTION], [], {}
    for name, title in SUITES.items():
        path = RESULTS / f"{name}.json"
        if not path.exists():
            continue
        record = json.loads(path.read_text())
        rows = [Row(**row) for row in record["rows"]]
        method = importlib.import_module(f"{__package__}.{name}").__doc__.strip()
        sections.append(f"## {title}\n\n{method}\n\n{table(rows)}\n")
        if cells := [row for row in rows if row.cell is not None]:
            chart_of_cells(cells)
            sections.append("![Ratio against size](images/everyday.png)\n")
            sections.append(f"The seed was {record['seed']}.\n")
        everything += rows
        setup = "; ".join(f"{key} {value}" for key, value in record["machine"].items())
        machines.setdefault(setup, []).append(f"`{name}`")
    sections.append("## Hardware and versions\n")
    sections += [f"{', '.join(names)}: {setup}.\n" for setup, names in machines.items()]
    (DOCS / "benchmarks.md").write_text("\n".join(sections))
    chart(everything)
