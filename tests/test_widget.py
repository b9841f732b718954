"""Drive the spring notebook's widget in JupyterLab, in headless Chromium."""

import base64
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
import traitlets
from playwright.sync_api import expect, sync_playwright

import schurx as sx
from notebooks.spring_widget import SpringNetwork

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"
PATIENCE = 180  # seconds for any one wait: only a failure takes this long
CHAIN = [(0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (1, 4)]
STAR = [(0, 1), (0, 2), (0, 3), (0, 4), (0, 5)]
GROUND = 0.0005


@pytest.fixture
def chromium():
    for name in ("chromium", "chromium-browser", "google-chrome"):
        if path := shutil.which(name):
            return path
    message = "the widget test needs Chromium on PATH (Debian: apt install chromium)"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)


@pytest.fixture
def notebook_url(tmp_path):
    """A private JupyterLab on loopback, in a copy of the notebooks' folder alone."""
    shutil.copytree(NOTEBOOKS, tmp_path, dirs_exist_ok=True)
    token = secrets.token_hex()
    folders = ["JUPYTER_CONFIG", "JUPYTER_DATA", "JUPYTER_RUNTIME"]
    folders += ["JUPYTERLAB_SETTINGS", "JUPYTERLAB_WORKSPACES"]
    env = {f"{name}_DIR": str(tmp_path / name) for name in folders}
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--expose-app-in-browser",
        "--ServerApp.websocket_ping_interval=0",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        "--LanguageServerManager.autodetect=False",
    ]
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options],
        cwd=tmp_path,
        env=os.environ | env | {"JUPYTER_TOKEN": token},
    )
    try:
        # The server names its port in one file, then writes a page to open.
        runtime, deadline = tmp_path / "JUPYTER_RUNTIME", time.monotonic() + PATIENCE
        while not list(runtime.glob("jpserver-*-open.html")):
            assert server.poll() is None, "JupyterLab stopped"
            assert time.monotonic() < deadline, "JupyterLab did not start"
            time.sleep(0.1)
        port = json.loads(next(runtime.glob("jpserver-*.json")).read_text())["port"]
        yield f"http://127.0.0.1:{port}/lab/tree/spring_network.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait(PATIENCE)


@pytest.fixture
def page(chromium, notebook_url):
    """The notebook, with its first four cells run and its widget in view."""
    loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium,
            args=["--disable-gpu", "--disable-quic", loopback_only],
        )
        page = browser.new_page(
            viewport={"width": 1250, "height": 1800}, has_touch=True
        )
        page.set_default_timeout(1000 * PATIENCE)
        expect.set_options(timeout=1000 * PATIENCE)
        page.goto(notebook_url)
        page.wait_for_function(
            """window.jupyterapp?.shell.currentWidget
                ?.sessionContext?.session?.kernel?.status === "idle" """,
            polling=100,
        )
        for _ in range(4):
            page.evaluate(
                "jupyterapp.commands.execute('notebook:run-cell-and-select-next')"
            )
        error = page.locator("[data-mime-type='application/vnd.jupyter.stderr']")
        page.locator(".springs").or_(error).first.wait_for()
        assert error.all_inner_texts() == []
        page.locator(".springs").scroll_into_view_if_needed()
        yield page
        browser.close()


@jax.jit
def free_beads(precision, pinned, heights):
    mean, cov = sx.conditional(np.zeros(6), sx.inv(precision), pinned, heights)
    return mean, sx.variance(cov) ** 0.5


def conditional(edges, weights, pins):
    """Every bead's mean and standard deviation, from a precision built here."""
    stretch = np.array([np.eye(6)[i] - np.eye(6)[j] for i, j in edges])
    precision = stretch.T @ np.diag(weights) @ stretch + GROUND * np.eye(6)
    pinned, heights = np.array(list(pins), int), np.array(list(pins.values()))
    free = np.setdiff1d(np.arange(6), pinned)
    mean, sd = np.zeros(6), np.zeros(6)
    mean[pinned] = heights
    mean[free], sd[free] = free_beads(precision, pinned, heights)
    return mean, sd


def read(page, selector, attribute):
    script = "(nodes, name) => nodes.map((node) => node.getAttribute(name))"
    return np.array(page.locator(selector).evaluate_all(script, attribute), float)


def bead(page, index):
    return page.get_by_role("slider", name=f"Bead {index}")


def height(page, index):
    return float(bead(page, index).get_attribute("aria-valuenow"))


def dropped_near(page, index, target):
    """The bead's height once it is within about a pixel of `target`."""
    page.wait_for_function(
        "([node, target]) => Math.abs(node.ariaValueNow - target) < 0.03",
        arg=[bead(page, index).element_handle(), target],
    )
    return height(page, index)


def centre(page, index):
    """Where the bead is drawn on the screen."""
    box = page.locator(".springs .bead circle").nth(index).bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def drag_with_mouse(page, index, to_y):
    x, y = centre(page, index)
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 30, to_y, steps=5)
    page.mouse.up()


def drag_with_finger(page, index, to_y):
    x, y = centre(page, index)
    touch = page.context.new_cdp_session(page)
    path = [("touchMove", [{"x": x, "y": at}]) for at in np.linspace(y, to_y, 6)[1:]]
    for kind, points in [("touchStart", [{"x": x, "y": y}]), *path, ("touchEnd", [])]:
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})


def assert_settles(page, edges, weights, pins, *, kernel_alive=True):
    """The beads come to rest on `conditional`'s mean, and the markers show it."""
    mean, sd = conditional(edges, weights, pins)
    red = page.locator(".springs .bead.pinned")
    expect(red).to_have_text([str(index) for index in sorted(pins)])
    expect(page.locator(".springs .stage")).to_have_attribute("data-moving", "false")
    heights = read(page, ".springs .handle", "aria-valuenow")
    np.testing.assert_allclose(heights, mean, atol=2e-3)
    shown = page.locator(".springs .height").all_text_contents()
    np.testing.assert_allclose(
        [float(x.replace("−", "-")) for x in shown], mean, atol=6e-3
    )
    readout = page.locator(".springs .readout").inner_text()
    assert [i for i in range(6) if f"bead {i} at" in readout] == sorted(pins)

    expect(page.locator(".springs.stale")).to_have_count(0 if kernel_alive else 1)
    if kernel_alive:
        for attribute, wanted in [("data-mean", mean), ("data-sd", sd)]:
            shown = read(page, ".springs .marker", attribute)
            np.testing.assert_allclose(shown, wanted, 1e-6, 2e-4)


def run_in_kernel(page, code):
    kernel = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"
    page.evaluate(f"(code) => void {kernel}.requestExecute({{code}})", code)


def test_beads_settle_on_the_conditional_mean(page, tmp_path):
    weights, pins = [1.0] * 6, {0: 2.0, 5: -1.5}
    assert_settles(page, CHAIN, weights, pins)

    # Dragging pins a bead where it is dropped: here, level with bead 0.
    drag_with_mouse(page, 3, centre(page, 0)[1])
    pins[3] = dropped_near(page, 3, 2.0)
    assert_settles(page, CHAIN, weights, pins)

    # From here on, the same steps of physics run without a picture drawn for each.
    page.emulate_media(reduced_motion="reduce")

    page.touchscreen.tap(*centre(page, 0))
    del pins[0]
    assert_settles(page, CHAIN, weights, pins)

    pins[1] = height(page, 1)
    page.mouse.click(*centre(page, 1))
    assert_settles(page, CHAIN, weights, pins)

    page.get_by_role("slider", name="shortcut stiffness").fill("4")
    page.get_by_role("slider", name="chain stiffness").press("ArrowLeft")
    weights = [0.9] * 5 + [4.0]
    assert_settles(page, CHAIN, weights, pins)

    # Lower bead 1 by two steps, then move on to bead 3 and release it.
    bead(page, 1).focus()
    for key in ["ArrowDown", "ArrowDown", "Tab", "Tab", "Space"]:
        page.keyboard.press(key)
    pins = {1: pins[1] - 0.2, 5: -1.5}
    assert_settles(page, CHAIN, weights, pins)

    page.get_by_role("button", name="Unpin all").click()
    assert_settles(page, CHAIN, weights, {})

    # Whatever is done while the kernel is busy reaches it in one message.
    run_in_kernel(
        page, "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)"
    )
    bead(page, 4).press("End")
    page.get_by_role("button", name="Star", exact=True).press("Enter")
    bead(page, 2).press("End")
    (tmp_path / "go").touch()
    weights, pins = [3.0, 0.5, 2.0, 1.5, 1.0], {1: 2.0, 2: 3.0, 5: -2.0}
    assert_settles(page, STAR, weights, pins)

    drag_with_finger(page, 3, centre(page, 5)[1])
    pins[3] = dropped_near(page, 3, -2.0)
    assert_settles(page, STAR, weights, pins)

    # The hub rests at the weighted average of the pins.
    for index, key in [(1, "Enter"), (3, "Enter"), (5, "End")]:
        bead(page, index).press(key)
    pins = {2: 3.0, 5: 3.0}
    assert_settles(page, STAR, weights, pins)
    expect(page.locator(".springs .height").first).to_have_text("+3.00")

    page.set_viewport_size({"width": 640, "height": 2600})
    expect(page.locator(".springs .stage")).to_have_attribute("data-moving", "false")
    labels = page.locator(".springs svg text").all()
    assert min(label.bounding_box()["height"] for label in labels) >= 11
    page.set_viewport_size({"width": 1250, "height": 1800})

    # JupyterLab keeps its own keys.
    with page.expect_response(lambda response: response.request.method == "PUT"):
        bead(page, 2).press("Control+s")
    bead(page, 2).press("Escape")
    expect(bead(page, 2)).not_to_be_focused()
    assert_settles(page, STAR, weights, pins)
    page.locator(".springs .hint").click()
    bead(page, 2).press("Shift+Enter")
    weights, pins = [1.0] * 6, {0: 2.0, 5: -1.5}
    assert_settles(page, CHAIN, weights, pins)

    # With Python gone the markers go stale, but the springs still find the answer.
    notice = page.get_by_text("Run the cells again")
    expect(notice).to_be_hidden()
    page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(notice).to_be_visible()
    bead(page, 0).press("Enter")
    assert_settles(page, CHAIN, weights, {5: -1.5}, kernel_alive=False)

    page.reload()
    still = base64.b64encode((NOTEBOOKS / "spring_widget.png").read_bytes()).decode()
    assert still in page.locator(".jp-RenderedImage img").first.get_attribute("src")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("pins", {1: np.nan}, "bead 1 must be from -3 to 3, not nan"),
        ("pins", {1: 4}, "bead 1 must be from -3 to 3, not 4"),
        ("pins", {6: 0}, "beads are 0 to 5, not 6"),
        ("stiffness", {"chain": np.nan}, "must be from 0 to 5, not nan"),
        ("stiffness", {"rope": 1}, "sliders are"),
        ("network", "ring", "any of"),
    ],
)
def test_a_bad_assignment_is_refused_and_changes_nothing(name, value, message):
    widget = SpringNetwork()
    before = widget.posterior
    with pytest.raises(traitlets.TraitError, match=message):
        setattr(widget, name, value)
    assert widget.posterior == before
    widget.network = "star"
    assert widget.posterior["mean"][0] == pytest.approx(1, abs=1e-3)
