"""The page at `/`, in a real Chromium."""

import os
import re
import shutil
from contextlib import contextmanager

import pytest

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def playwright():
    api = pytest.importorskip("playwright.sync_api", reason="the status page's tests need playwright")
    api.expect.set_options(timeout=30_000)
    return api


@pytest.fixture(scope="module")
def browser(playwright):
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("the status page's tests need chromium on PATH")
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=path, args=QUIET) as running:
        yield running


@contextmanager
def tab(browser, **options):
    """Fails on an uncaught error, and on anything that the page's policy blocks."""
    with browser.new_context(**options) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        yield page
        assert not faults


def test_the_page_allows_only_its_own_script_and_style(plain):
    policy = plain.http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    assert re.search(r"script-src 'sha256-[^' ]+'(;|$)", policy)


def test_the_page_is_told_the_formats(plain):
    page = plain.http.get("/").text
    assert "JSON, JSON Lines, CSV, Arrow, Parquet, .npy or .npz" in page
    assert '["tsv", "text/tab-separated-values"]' in page and '["ndjson", "application/x-ndjson"]' in page


def test_a_visit_by_keyboard_with_a_key(start, browser, playwright):
    server, expect = start(api_keys="ops:sesame", queue_size=9), playwright.expect
    server.http.headers["authorization"] = "Bearer sesame"
    for query in "", f"?by={MARKUP}":
        job = server.http.post(f"/v1/sort{query}", content='{"k":[2,1]}', headers={"prefer": "respond-async"})
        server.http.get(job.headers["location"], params={"wait": 30})

    with tab(browser, viewport={"width": 320, "height": 700}, color_scheme="dark") as page:
        page.goto(server.url)
        for key, shown in ("wrong", "#key-error"), ("sesame", "main"):
            expect(page.get_by_label("API key")).to_be_focused()
            page.keyboard.type(f"{key}\n")
            expect(page.locator(shown)).to_be_visible()
        expect(page.locator("#jobs .state")).to_have_text(["failed", "succeeded"])
        expect(page.locator("#jobs .error").first).to_contain_text(MARKUP)
        with server.open_request("/v1/sort", 100, "Authorization: Bearer sesame"):
            expect(page.locator("#charts section").last).to_contain_text("1 of 9")

        expect(page.locator("#file")).to_be_focused()
        file = {"name": f"{MARKUP}.csv", "mimeType": "application/vnd.ms-excel", "buffer": b"k,v\n2,a\n1,c\n1,b\n"}
        page.set_input_files("#file", file)
        page.keyboard.press("Tab")
        page.keyboard.type("<b>\n")
        expect(page.locator("#sort-error")).to_contain_text(re.compile(re.escape(MARKUP) + r"\.csv: .*<b>"))
        page.keyboard.press("Control+a")
        page.keyboard.type("k, v\n")
        expect(page.locator("#download")).to_contain_text(f"{MARKUP}-sorted.csv")
        with page.expect_download() as download:
            for key in "Tab", "Tab", "Tab", "Enter":
                page.keyboard.press(key)
        assert download.value.path().read_text() == "k,v\n1,b\n1,c\n2,a\n"
        assert page.locator("img, b").count() == 0
        assert page.evaluate("[document.documentElement.scrollWidth, localStorage.length]") == [320, 0]

        page.reload()
        page.get_by_role("button", name="Forget key").click()
        expect(page.get_by_label("API key")).to_be_visible()


def test_a_dropped_file_under_a_root_path(start, browser, playwright):
    server = start(command=["uvicorn", "--factory", "service:create_app", "--port", "0", "--root-path", "/yard"])
    expect = playwright.expect

    def proxy(route):
        assert route.request.url.startswith(f"{server.url}/yard")
        route.continue_(url=route.request.url.replace("/yard", ""))

    with tab(browser) as page:
        page.route("**/*", proxy)
        page.goto(f"{server.url}/yard")
        expect(page.locator("#no-jobs")).to_be_visible()
        drop = "const data = new DataTransfer(); data.items.add(new File(['[3,1,2]'], 'x.json')); return data"
        page.dispatch_event("#drop", "drop", {"dataTransfer": page.evaluate_handle(f"() => {{ {drop} }}")})
        page.select_option("#order", "desc")
        page.get_by_role("button", name="Sort", exact=True).click()
        with page.expect_download() as download:
            page.click("#download")
        assert (download.value.suggested_filename, download.value.path().read_text()) == ("x-sorted.json", "[3,2,1]")
        server.close()
        expect(page.locator("#summary")).to_have_text("The server cannot be reached.")


def test_columns_options_and_a_file_that_changes(start, browser, playwright, tmp_path):
    server, expect, file = start(), playwright.expect, tmp_path / "days.csv"
    file.write_text('"day, local",zip\n' + "01/02/2024,10\n02/01/2024,9\n" * 50_000)

    def first_row():
        page.get_by_role("button", name="Sort", exact=True).click()
        with page.expect_download() as download:
            page.click("#download")
        return download.value.path().read_text().splitlines()[1]

    with tab(browser) as page:
        page.goto(server.url)
        page.set_input_files("#file", file)
        expect(page.locator("#columns button")).to_have_text(["day, local", "zip"])
        page.get_by_role("button", name="day, local").click()
        page.get_by_role("button", name="Sort", exact=True).click()
        expect(page.locator("#sort-error")).to_contain_text("date_format")
        page.fill("#options", "date_format=%d/%m/%Y")
        page.check("#spill")
        assert first_row() == "02/01/2024,9"
        expect(page.locator("#requests .request").first).to_contain_text("spill=true")
        page.select_option("#order", "desc")
        expect(page.locator("#download")).to_be_hidden()
        page.fill("#options", "types=zip:string")
        page.fill("#by", "zip")
        assert first_row() == "02/01/2024,9"
        page.fill("#by", "zip, ")
        expect(page.locator("#download")).to_be_hidden()

        file.write_text("zip\n1\n")
        os.utime(file, (1, 1))
        page.get_by_role("button", name="Sort", exact=True).click()
        expect(page.locator("#sort-error")).to_contain_text("has changed since you chose it")
    assert server.http.get("/v1/datasets").json() == []


def test_refusals_a_backlog_the_metrics_key_and_an_outage(start, browser, playwright):
    server, expect = start(rigged=True, api_keys="ops:sesame,other:else,metrics:scrape"), playwright.expect
    server.http.headers["authorization"] = "Bearer sesame"
    server.post("sort", None, generate="ones", dtype="int8", shape=2**46)
    for _ in range(30):
        server.check_works()
    assert server.http.get("/v1/requests", headers={"authorization": "Bearer else"}).json() == []
    server.arm("busy")
    for _ in range(25):
        server.post("sort", "[2,1]", {"prefer": "respond-async"})

    with tab(browser) as page:
        page.goto(server.url)
        for key, shown in ("scrape", "only reads /metrics"), ("sesame", "Recent requests"):
            expect(page.get_by_label("API key")).to_be_focused()
            page.keyboard.type(f"{key}\n")
            expect(page.get_by_text(shown)).to_be_visible()
        expect(page.locator("#requests .state").last).to_have_text("507")
        expect(page.locator("#jobs .state").first).to_contain_text("running")

        line = page.locator("#charts .line").first
        expect(line).to_have_attribute("d", re.compile(r"^M[^M]*$"))
        page.route("**/v1/status", lambda route: route.abort())
        expect(page.locator("#charts strong").first).to_have_text("?")
        page.unroute("**/v1/status")
        expect(line).to_have_attribute("d", re.compile(r"^M[^M]*M[^M]*$"))
    server.disarm("busy")
