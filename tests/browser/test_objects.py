"""A pointer to S3, opened in the state tree."""

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.support import buckets, loopback

PAGE = b"<script>alert(1)</script><img src='/pixel'> password=Tr0ub4dor"


@pytest.mark.full
def test_it_is_checked_previewed_as_text_and_downloaded(page, installation):
    store = buckets.record(installation.folder / "s.sqlite", {"t": {"report": buckets.pointer("a/page.html", PAGE)}})
    with loopback.answering(lambda _: (200, PAGE, {"Content-Type": "text/html"})) as s3:
        (installation.folder / "agentdebug.toml").write_text(buckets.table(s3.url))
        with installation.serving("serve", store) as served:
            page.goto(served.new_link())
            page.goto(f"{served.url}/sources/default/thread?id=t&tab=state")
            page.locator(".pointer > summary").click()
            expect(page.locator(".object .tag")).to_have_text("matches")
            expect(page.locator(".object pre")).to_have_text(PAGE.decode().replace("Tr0ub4dor", "[masked]"))
            results = Axe().run(page)
            assert results.violations_count == 0, results.generate_report()
            with page.expect_download() as saved:
                page.get_by_role("button", name="Download").click()
            assert saved.value.path().read_bytes() == PAGE
