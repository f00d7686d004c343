"""The HTML report in a real browser."""

import pytest
from playwright.sync_api import sync_playwright

from command import HANG_S
from loadbench.report import forms
from loadbench.report.document import advise
from needs import chromium_path
from simulation import HOSTILE, hostile

pytestmark = pytest.mark.needs("chromium")

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    path = chromium_path()
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET, timeout=1000 * HANG_S)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    results = hostile()
    path.write_text(forms.render("html", advise(results), results), encoding="utf-8")
    return path.as_uri()


@pytest.fixture
def page(browser, url):
    page = browser.new_page(offline=True)
    page.set_default_timeout(1000 * HANG_S)
    requests = []
    trouble = []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("dialog", "pageerror", "console"):
        page.on(event, lambda what: trouble.append(what))
    page.goto(url)
    yield page
    page.close()
    assert set(requests) <= {url}
    assert trouble == []


def test_it_is_one_offline_file_with_three_charts_and_users_text_as_text(page):
    assert page.locator("figure svg").count() == 3
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert HOSTILE in page.locator("main").inner_text()
    assert HOSTILE in page.locator("figure svg").first.text_content()


def test_the_answer_is_on_the_first_screen(page):
    page.set_viewport_size({"width": 1280, "height": 720})
    assert page.locator(".answer dt").all_text_contents() == ["Verdict", "Why", "Do"]
    answer = page.locator(".answer").bounding_box()
    assert answer["y"] + answer["height"] < 720


def test_the_trials_sort_as_numbers(page):
    def rates():
        cells = page.locator(".sortable td:nth-child(7)").all_inner_texts()
        return [float(cell.replace(",", "")) for cell in cells if cell]

    assert rates() != sorted(rates())
    for descending in (False, True):
        page.get_by_role("button", name="Images/s").click()
        assert rates() == sorted(rates(), reverse=descending)


@pytest.mark.parametrize(
    ("scheme", "media", "light"),
    [("light", "screen", True), ("dark", "screen", False), ("dark", "print", True)],
)
def test_page_and_charts_follow_the_colour_scheme(page, scheme, media, light):
    page.emulate_media(color_scheme=scheme, media=media)

    def is_light(selector, name):
        colour = page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{name}")
        return int(colour.split("(")[1].split(",")[0]) > 128

    assert (is_light("body", "backgroundColor"), is_light("svg text", "fill")) == (light, not light)


def test_a_phone_needs_no_sideways_scrolling(page):
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
