import io
import shutil
import threading
import time

import pytest
import uvicorn
from huggingface_hub.utils import httpx
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.support.documents import prose, write_pdf
from ultravbert.search.server import listen
from ultravbert.search.store import file_id
from ultravbert.search.web import create_app

MARKUP = "<img src=x onerror=document.title='ran'>"
LIMIT = 20_000


@pytest.fixture
def api(index, checkpoint):
    with listen(0) as socket:
        server = uvicorn.Server(uvicorn.Config(create_app(index, str(checkpoint), None, LIMIT), log_level="warning"))
        thread = threading.Thread(target=server.run, args=([socket],))
        thread.start()
        host, port = socket.getsockname()
        with httpx.Client(base_url=f"http://{host}:{port}", trust_env=False, timeout=60) as client:
            yield client
        server.should_exit = True
        thread.join()


def finished(api):
    while any(upload["state"] in ("waiting", "indexing") for upload in api.get("/api/uploads").json()):
        time.sleep(0.02)
    return api.get("/api/uploads").json()


def test_the_api(api, index):
    [hit] = api.get("/api/search", params={"q": "harvest", "mode": "text"}).json()
    page = f"/api/files/{hit['id']}/pages/{hit['page']}"
    assert Image.open(io.BytesIO(api.get(f"{page}/image?size=200").content)).size == (150, 200)
    maps = api.get(f"{page}/maps?q=the harvest").json()
    assert maps["words"] == ["the", "harvest"] and [len(rows) for rows in maps["maps"]] == [6, 6]
    assert len({api.get(f"{page}/heatmap?q=the harvest&word={word}").content for word in (0, 1)}) == 2
    assert list(map(len, api.post(f"{page}/fill", json={"text": "<|mask|> and <|mask|>"}).json())) == [5, 5]
    assert [file["pages"] for file in api.get("/api/files").json()] == [3, 2]
    assert "/api/search" in api.get("/openapi.json").json()["paths"]
    for response, status in [
        (api.get("/api/search?q=+"), 400),
        (api.get("/api/search?q=a&top=0"), 400),
        (api.get("/api/search", params={"q": "a" * 2001}), 422),
        (api.get(f"{page}/heatmap?q=a&word=1"), 400),
        (api.get(f"{page}/image?size=99999"), 422),
        (api.post(f"{page}/fill", json={"text": "no mask"}), 400),
    ]:
        assert response.status_code == status and response.json()["detail"]


def test_only_indexed_pages_are_served(api, docs):
    other, known = write_pdf(docs / "new.pdf", ["secret"]), file_id(docs / "a.pdf")
    for path in (f"{file_id(other)}/pages/1", f"{known}/pages/4", f"{known}/pages/0", "x' OR '1'='1/pages/1"):
        assert api.get(f"/api/files/{path}/image").status_code == 404
    assert api.get("/%2e%2e/web.py").status_code == 404
    other.replace(docs / "a.pdf")
    assert "has changed" in api.get(f"/api/files/{known}/pages/1/image").json()["detail"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.invalid"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_other_sites_are_refused(api, headers):
    assert api.base_url.host == "127.0.0.1"
    assert api.get("/api/files", headers=headers).status_code == 403
    assert api.post("/api/uploads?name=a.pdf", headers=headers, content=b"x").status_code == 403


def test_uploads(api, index, tmp_path):
    first, second = (write_pdf(tmp_path / "x.pdf", [text]).read_bytes() for text in ("zebra", "okapi"))
    for name, content, status in [
        ("../../x.pdf", first, 202),
        ("x.pdf", first, 202),
        ("C:\\x.pdf", second, 202),
        ("bad.png", b"no", 202),
        ("x.html", first, 415),
        ("big.pdf", bytes(LIMIT + 1), 413),
        ("big.pdf", iter([bytes(LIMIT), b"x"]), 413),
    ]:
        assert api.post("/api/uploads", params={"name": name}, content=content).status_code == status
    assert [upload["state"] for upload in finished(api)] == ["done", "done", "done", "failed"]
    assert sorted(file.name for file in (tmp_path / "index" / "uploads").iterdir()) == ["x (2).pdf", "x.pdf"]
    assert index.search("okapi", mode="text")[0].file.name == "x (2).pdf"


@pytest.fixture
def tab(api):
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        tab, faults = browser.new_page(viewport={"width": 360, "height": 700}), []
        tab.on("pageerror", lambda error: faults.append(error))
        tab.on("request", lambda sent: str(api.base_url) in sent.url or faults.append(sent.url))
        expect.set_options(timeout=30_000)
        tab.goto(str(api.base_url))
        expect(tab.locator("#size")).to_contain_text("pages")
        yield tab
        assert not faults and tab.title() == "UltraVBERT"
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360
        browser.close()


def test_searching_and_filling_by_keyboard_on_a_phone(tab, index, docs):
    index.update(write_pdf(docs / f"{MARKUP}.pdf", [f"zebra {prose(9)}"]))
    tab.keyboard.type(f"zebra {MARKUP}\n")
    expect(tab.locator("#search-status")).to_contain_text(MARKUP)
    expect(tab.locator("#hits li")).to_have_count(6)
    expect(tab.locator("#hits")).to_contain_text(f"{MARKUP}.pdf")
    for key in ("Tab", "Tab", "Tab", "Enter", "Tab", "Tab"):
        tab.keyboard.press(key)
    with tab.expect_response(lambda response: "word=0" in response.url and response.ok):
        tab.keyboard.press("Enter")
    expect(tab.get_by_role("button", name="zebra", exact=True)).to_have_attribute("aria-pressed", "true")
    expect(tab.locator("#page")).to_have_js_property("naturalHeight", 96)
    assert tab.locator("img[src=x]").count() == 0 and tab.evaluate("document.documentElement.scrollWidth") <= 360

    tab.get_by_role("tab", name="Search").press("ArrowRight")
    expect(tab.locator("#fill-page")).to_be_visible()
    tab.get_by_role("button", name="Insert mask").press("Enter")
    tab.keyboard.type(" began\n")
    expect(tab.locator("#candidates li")).to_have_count(5)


def test_dropping_files(tab, tmp_path):
    files = {"new.pdf": list(write_pdf(tmp_path / "x.pdf", ["zebra", "okapi"]).read_bytes()), "bad.png": [1]}
    drop = """files => {
        const dataTransfer = new DataTransfer();
        for (const name in files) dataTransfer.items.add(new File([new Uint8Array(files[name])], name));
        document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }"""
    tab.evaluate(drop, files)
    expect(tab.locator("#uploads li")).to_contain_text(["added", "not in a supported format"])
    expect(tab.locator("#size")).to_have_text("7 pages")
    tab.get_by_role("searchbox").press("Enter")
    expect(tab.locator("#search-status")).to_have_text("The query is empty.")
