import shutil
from dataclasses import replace

import pytest

from evidence_transport.workflows.experiment import experiment
from tests.training.helpers import QUICK_CONFIG

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
def test_experiment_report_renders_offline(tmp_path):
    config = replace(QUICK_CONFIG, steps=2)
    summary = experiment("room:0", tmp_path, audit_on="room:1", config=config, seeds=1, always_audit=True)
    errors = []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM).new_page(offline=True)
        page.on("pageerror", errors.append)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto((tmp_path / "report.html").as_uri(), timeout=120_000)
        assert page.locator(".banner").first.inner_text() == summary["conclusion"]
        assert page.locator(".barlayer .point").count() == 6
        risk_chart = page.locator(".chart").last
        assert risk_chart.locator(".scatterlayer .point").count() == 10
        assert risk_chart.evaluate("chart => chart.data[0].y") == [d["mean"] for d in summary["audit"]["error_by_risk"]]
        page.get_by_role("tab", name="V5").click()
        assert page.locator("[role=tabpanel]:visible img").evaluate("image => image.naturalWidth") > 100
    assert errors == []
