"""The code in the README and the manual runs as written."""

import re
from pathlib import Path

import pytest

import schurx

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)
    )


@pytest.mark.parametrize(
    "page", list(filter(code_of, PAGES)), ids=lambda page: page.name
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    exec(compile(code_of(page), page.name, "exec"), {"__name__": "__main__"})


def test_the_reference_lists_every_public_name():
    listed = re.findall(
        r"^::: schurx\.(\w+)$", (ROOT / "docs/reference.md").read_text(), re.M
    )
    assert set(listed) == set(schurx.__all__) - {"rules"}
