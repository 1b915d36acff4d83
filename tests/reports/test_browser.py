"""Both pages, opened from files in headless Chromium."""

import shutil

import pytest

from opd_jax import TokenView, report
from tests.reports.test_report import write_run
from tests.reports.test_token_view import MARKUP, scored_row

pytestmark = pytest.mark.slow

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def show(browser, tmp_path):
    """Opens some HTML, and afterwards checks that it requested nothing."""
    file, requests, pages = tmp_path / "page.html", [], []

    def show(html, width=800, height=500, **options):
        file.write_text(html, encoding="utf-8")
        page = browser.new_page(viewport={"width": width, "height": height}, offline=True, **options)
        pages.append(page)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        return page

    yield show
    for page in pages:
        page.close()
    assert set(requests) == {file.as_uri()}


def tips(page):
    return [" ".join(text.split()) for text in page.locator(".opd-tip:visible").all_inner_texts()]


def test_hover_and_focus_need_no_javascript(show):
    row = scored_row([" 8", "\n", "", "狐", "<|im_end|>"], [3.0, 0.5, 1.0, 1.0, 0.0])
    page = show(TokenView([row]).html(), java_script_enabled=False)
    assert page.locator(".opd-answer").inner_text() == " 8↵\n狐<|im_end|>"
    assert tips(page) == []
    page.keyboard.press("Tab")
    assert tips(page) == [
        '" 8" student log p -0.250 teacher log p -3.250 penalty 3.000 exact KL 0.125 '
        'The teacher would write 60.7% " seven"'
    ]
    page.mouse.click(1, 1)
    for token, text in zip(page.locator(".opd-token").all(), ['" 8"', r'"\n"', '"狐"', '"<|im_end|>"'], strict=True):
        token.hover()
        assert [tip.startswith(text) for tip in tips(page)] == [True]


@pytest.mark.parametrize(("width", "height"), [(800, 500), (320, 400), (800, 260)])
def test_tooltip_stays_in_the_window(show, width, height):
    page = show(TokenView([scored_row(["word"] * 1500)]).html(), width, height)
    page.evaluate("scrollTo(0, 250)")
    corners = page.evaluate("""() => {
        const seen = [...document.querySelectorAll(".opd-token")].flatMap(token => [...token.getClientRects()])
            .map(box => [box.x + box.width / 2, box.y + box.height / 2]).filter(([, y]) => y > 0 && y < innerHeight);
        return [[1, 1], [1, -1], [-1, 1], [-1, -1]].map(([a, b]) =>
            seen.reduce((p, q) => a * p[0] + b * p[1] > a * q[0] + b * q[1] ? p : q));
    }""")
    for x, y in corners:
        page.mouse.move(x, y)
        box = page.locator(".opd-tip:visible").bounding_box()
        assert 0 <= box["x"] <= width - box["width"] and 0 <= box["y"] <= height - box["height"]


def test_token_view_shows_markup_as_text(show):
    page = show(TokenView([scored_row([MARKUP], prompt=MARKUP, favourite=MARKUP)], f"</title>{MARKUP}").html())
    page.locator(".opd-token").hover()
    assert page.locator("body").inner_text().count(MARKUP) == 5
    assert page.title() == f"</title>{MARKUP}"
    assert page.locator("script, img").count() == 0


def test_notebook_view_takes_the_themes_colours(show):
    fragment = TokenView([scored_row(["a"])])._repr_html_()
    page = show(f'<meta charset="utf-8"><body style="background: black; color: rgb(1, 222, 3)">{fragment}')
    assert page.locator(".opd-token").evaluate("token => getComputedStyle(token).color") == "rgb(1, 222, 3)"


def test_no_word_is_split_in_the_tables_of_twelve_groups(show, tmp_path):
    for number in range(12):
        loss = {"name": ("sampled_reverse_kl", "reverse_kl")[number % 2], "discount": number // 2 / 10}
        write_run(tmp_path / "runs" / str(number), {"completion_length": [2, 1]}, loss=loss)
    page = show(report(tmp_path / "runs", tmp_path / "out.html").read_text(encoding="utf-8"), 420, 800)
    split = page.evaluate("""() => [...document.querySelectorAll("th, th *, td, td *")]
        .flatMap(cell => [...cell.childNodes].filter(node => node.nodeType == Node.TEXT_NODE))
        .flatMap(node => [...node.data.matchAll(/\\S+/g)].filter(word => {
            const range = new Range();
            range.setStart(node, word.index);
            range.setEnd(node, word.index + word[0].length);
            return range.getClientRects().length > 1;
        }))""")
    assert split == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_report_stands_alone_and_shows_markup_as_text(show, tmp_path):
    write_run(tmp_path / "runs" / "a", {"loss": [2, 1]}, data={"system_prompt": MARKUP})
    write_run(tmp_path / "runs" / "b", {"loss": [3, 2]}, data={"system_prompt": "plain"})
    page = show(report(tmp_path / "runs", tmp_path / "elsewhere" / "out.html").read_text(encoding="utf-8"))
    assert page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)") == [1500]
    assert MARKUP in page.locator(".settings").inner_text()
    assert page.locator(".sample .text").all_inner_texts()[:2] == ["<b>Why?</b>", "<i>a at 1</i>"]
    assert page.locator("script").count() == 0
