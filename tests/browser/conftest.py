import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.servers import program

expect.set_options(timeout=45_000)


# Not for the whole session: while it runs, Playwright's event loop makes Django refuse queries.
@pytest.fixture(scope="module")
def chromium():
    others = ("chromium-browser", "google-chrome", "/Applications/Chromium.app/Contents/MacOS/Chromium")
    executable = next(filter(None, map(shutil.which, others)), None) or program("chromium", "chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        yield browser
        browser.close()


@pytest.fixture
def page(chromium):
    """It fails the test on a script error, a breach of the content policy, or a request to another host."""
    context = chromium.new_context(viewport={"width": 1440, "height": 900})
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    yield page
    context.close()
    assert faults == []
