"""The code in the README and the manual runs as written."""

import re

import pytest

import schurx
from examples.figures import PAGES, ROOT, code_of, run


@pytest.mark.parametrize(
    "page", list(filter(code_of, PAGES)), ids=lambda page: page.name
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page, tmp_path)
    for plot in tmp_path.glob("*.png"):
        assert f"images/{plot.name})" in page.read_text()


def test_the_reference_lists_every_public_name():
    listed = re.findall(
        r"^::: schurx\.(\w+)$", (ROOT / "docs/reference.md").read_text(), re.M
    )
    assert set(listed) == set(schurx.__all__) - {"rules"}
