"""The way to the provider and back, under the content policy, and the pages of long-term memory."""

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.memories.test_memories import PROJECT, fill
from tests.support import provider as providers
from tests.support.dashboard import Installation

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sign-on")
    fill(folder / "shop.sqlite")
    source = f'[sources.shop]\nurl = "shop.sqlite"\nproject = "{PROJECT}"\nsandbox.allow_weak = true\n'
    with providers.provider() as provider:
        provider.claims["groups"] = ["on-call", "privacy"]
        (folder / "agentdebug.toml").write_text(source + provider.table())
        with Installation(folder, OIDC_SECRET=providers.CLIENT_SECRET).serving("serve") as dashboard:
            yield dashboard, provider


def accessible(page):
    assert Axe().run(page).response["violations"] == []


def test_from_a_link_through_the_provider_to_a_fork_with_memory(served, page):
    page.goto(f"{served[0].url}/sources/shop/memory")
    accessible(page)
    page.get_by_role("link", name="Sign in with Acme").click()
    expect(page.get_by_role("heading", name="Long-term memory")).to_be_visible()
    page.get_by_label("Namespaces below this one").get_by_role("link", name="users").click()
    accessible(page)
    page.get_by_role("link", name="draft").click()
    expect(page.get_by_text("unsent")).to_be_visible()
    accessible(page)

    start = served[0].api().get("sources/shop/history", id="u_1")["steps"][-2]["checkpoint_id"]
    page.goto(f"{served[0].url}/forks/new?source=shop&id=u_1&at={start}")
    page.get_by_label("Long-term memory").fill("users.u_1")
    page.get_by_role("button", name="Run in the sandbox").click()
    expect(page.get_by_text('profile = {"visits": 42}')).to_be_visible()
    accessible(page)


def test_the_policy_stops_inline_code_and_other_origins(served, chromium):
    dashboard, provider = served
    page = chromium.new_page()
    page.goto(f"{dashboard.url}/sign-in")
    stopped = page.evaluate(
        """async other => {
            const stopped = new Set();
            addEventListener("securitypolicyviolation", event => stopped.add(event.effectiveDirective));
            document.body.insertAdjacentHTML("beforeend", `<p style="color: red"><img src="${other}/image">`);
            document.body.append(Object.assign(document.createElement("script"), {text: "window.ran = true"}));
            await fetch(`${other}/keys`).catch(() => {});
            document.body.appendChild(Object.assign(document.createElement("form"), {action: other})).submit();
            for (let n = 0; n < 100 && stopped.size < 5; n++) await new Promise(done => setTimeout(done, 50));
            return [[...stopped].sort(), window.ran ?? false];
        }""",
        provider.url,
    )
    assert stopped == [["connect-src", "form-action", "img-src", "script-src-elem", "style-src-attr"], False]
    page.close()
