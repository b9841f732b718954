"""Run the code of the README and the manual, and save each page's plot beside it."""

import re
import sys
from pathlib import Path
from unittest import mock

import matplotlib.pyplot as plt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)
    return "\n".join(blocks)


def run(page, folder):
    def save():
        plt.savefig(folder / f"{page.stem.lower()}.png", dpi=100, bbox_inches="tight")
        plt.close()

    style = {"backend": "Agg", "figure.figsize": (7, 3)}
    with plt.rc_context(style), mock.patch.object(plt, "show", save):
        exec(compile(code_of(page), page.name, "exec"), {"__name__": "__main__"})


if __name__ == "__main__":
    for page in PAGES:
        if "plt.show()" in code_of(page) and page.stem in (sys.argv[1:] or [page.stem]):
            run(page, ROOT / "docs" / "images")
