"""The benchmark page and its chart, made from the saved results."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from .harness import Row

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"
SUITES = {
    "dense": "Dense matrices",
    "small": "Small blocks",
    "low_rank": "Low rank",
    "sparse": "Sparse precisions",
    "grids": "Grids, chains and Toeplitz matrices",
    "matrix_free": "Matrix-free",
}
INTRODUCTION = """# Benchmarks

`make bench` measures these figures and writes this page; `make bench SUITES=dense`
runs one part. All work is in float64. Rivals run side by side, and their answers are
checked against each other. Times leave out compilation, which has its own column.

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
    for row in rows:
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
    rows = [row for row in rows if row.target is not None]
    figure = Figure(figsize=(11, 0.22 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    margins = [row.margin for row in rows]
    colors = ["#2a7f62" if margin >= 1 else "#c8442f" for margin in margins]
    bars = axes.barh(range(len(rows)), [m - 1 for m in margins], left=1, color=colors)
    axes.bar_label(bars, [phrase(row, row.figure) for row in rows], padding=3, size=7)
    names = [f"{row.work} ({row.peer or row.unit})".replace("`", "") for row in rows]
    axes.set_yticks(range(len(rows)), names, size=7)
    axes.set(xscale="log", xlim=(min(margins) / 4, max(margins) * 4))
    axes.set(ylim=(len(rows), -1), xlabel="Margin over the target (1 = just met)")
    axes.axvline(1, color="black", linewidth=0.8)
    figure.savefig(DOCS / "images" / "benchmarks.png", dpi=110)


def write_page():
    sections, every_row, machines = [INTRODUCTION], [], {}
    for name, title in SUITES.items():
        path = RESULTS / f"{name}.json"
        if not path.exists():
            continue
        record = json.loads(path.read_text())
        rows = [Row(**row) for row in record["rows"]]
        every_row += rows
        sections.append(f"## {title}\n\n{record['method']}\n\n{table(rows)}\n")
        setup = "; ".join(f"{key} {value}" for key, value in record["machine"].items())
        machines.setdefault(setup, []).append(f"`{name}`")
    sections.append("## Hardware and versions\n")
    sections += [f"{', '.join(names)}: {setup}.\n" for setup, names in machines.items()]
    (DOCS / "benchmarks.md").write_text("\n".join(sections))
    chart(every_row)
