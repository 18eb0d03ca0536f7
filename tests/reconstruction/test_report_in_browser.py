import io
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from evidence_transport.data.room import procedural_room
from evidence_transport.export.report.page import format_value
from evidence_transport.workflows.reconstruction import reconstruct_capture
from tests.reconstruction.helpers import RoomScene, read_metrics

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
TIMEOUT_MS = 120_000  # WebGL is rendered in software


@pytest.fixture(scope="module")
def open_report():
    """Yield a function that opens a page offline. No page may log an error or request an external resource."""
    errors = []

    def open_page(path):
        page = browser.new_page(viewport={"width": 1000, "height": 760}, offline=True)
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", errors.append)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or errors.append(request.url))
        page.goto(path.as_uri())
        return page

    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=["--enable-unsafe-swiftshader"])
        yield open_page
        browser.close()
    assert errors == []


@pytest.fixture(scope="module")
def page(open_report, result_directory, tmp_path_factory):
    return open_report(
        shutil.copy(result_directory / "report.html", tmp_path_factory.mktemp("standalone") / "report.html")
    )


def find_section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def get_image_sources(locator):
    return locator.locator("figure > img:visible").evaluate_all("images => images.map(image => image.src)")


def test_page_shows_images_and_metrics(page, result_directory):
    assert page.title() == RoomScene.NAME
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert (
        format_value(read_metrics(result_directory)["metrics"]["abs_rel"]) in page.locator(".tiles").first.inner_text()
    )
    assert find_section(page, "Rendered maps").locator(".color-bar:visible").count() == 7


def test_tabs_and_slider_change_images(page):
    maps, evidence = find_section(page, "Rendered maps"), find_section(page, "Evidence")
    before = get_image_sources(maps)
    maps.get_by_role("tab", name="Target 5").click()
    assert len(before) == len(get_image_sources(maps)) == 12
    assert len(set(before) & set(get_image_sources(maps))) <= 1  # both visibility maps may be fully opaque

    evidence.get_by_role("tab", name="From the front").click()
    before, slice_label = get_image_sources(evidence), evidence.locator("output:visible").inner_text()
    evidence.locator("input:visible").press("PageUp")
    assert set(before).isdisjoint(get_image_sources(evidence))
    assert evidence.locator("output:visible").inner_text() != slice_label


@pytest.mark.parametrize("tab", ["Mesh", "Points"])
def test_dragging_rotates_surfaces(page, tab):
    def take_screenshot():
        return np.asarray(Image.open(io.BytesIO(chart.screenshot())).convert("L"), float)

    def get_eye_position():
        eye = chart.evaluate("chart => chart.layout.scene.camera.eye")
        return complex(eye["x"], eye["y"])

    page.get_by_role("tab", name=tab).click()
    chart = page.locator(".chart:visible")
    chart.locator("canvas").first.wait_for()
    before, initial_eye, box = take_screenshot(), get_eye_position(), chart.bounding_box()
    bright_pixel_count = (before > 60).sum()
    assert bright_pixel_count > 0.02 * before.size
    page.mouse.move(box["x"] + 400, box["y"] + 300)
    page.mouse.down()
    page.mouse.move(box["x"] + 600, box["y"] + 300, steps=2)
    page.mouse.up()
    assert (np.abs(take_screenshot() - before) > 10).sum() > 0.2 * bright_pixel_count
    assert abs(np.angle(get_eye_position() / initial_eye, deg=True)) > 10


def test_narrow_viewport_has_no_horizontal_overflow(page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")
    assert page.evaluate("[...document.querySelectorAll('figcaption')].every(c => c.scrollWidth <= c.clientWidth)")
    page.set_viewport_size({"width": 1000, "height": 760})


def test_view_names_are_escaped(open_report, tmp_path):
    names = tuple(f"</script><b id=bold>{view}</b> & é" for view in range(6))
    reconstruct_capture(
        replace(procedural_room(size=(36, 48)), names=names), tmp_path, targets=[4], resolution=24, refine_steps=0
    )
    page = open_report(tmp_path / "report.html")
    assert page.locator("#bold").count() == 0
    assert names[4] in find_section(page, "Metrics and timings").inner_text()
