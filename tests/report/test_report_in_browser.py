import shutil

import pytest
from synthetic_runs import make_run

from mammo_ray.report.page import render_report

CHROMIUM = shutil.which("chromium")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
CLIPPED = """[document.documentElement, ...document.querySelectorAll('.scroll')]
    .filter(box => box.scrollWidth > box.clientWidth + 1).map(box => box.textContent.slice(0, 80))"""


@pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")
def test_the_page_stands_alone_and_fits_the_screen_and_paper(tmp_path):
    from playwright.sync_api import sync_playwright

    arms = {f"efficientnet-b2-adagrad-{n}": 0.9 - n / 20 for n in range(5)}
    file = tmp_path / "report.html"
    file.write_bytes(render_report([make_run(arms, external=True, reference="birads")])["report.html"])
    requests, complaints = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        page = browser.new_page(viewport={"width": 1000, "height": 800}, offline=True)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(file.as_uri())

        assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
        assert not complaints
        assert page.locator(".finding").bounding_box()["y"] < 400
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) > 20
        assert all(widths)
        assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
        assert page.evaluate(CLIPPED) == []

        # The printable width of A4.
        page.set_viewport_size({"width": 688, "height": 1000})
        page.emulate_media(media="print")
        assert page.evaluate(CLIPPED) == []
        browser.close()
