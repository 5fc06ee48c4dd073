"""A thread's page asks for its notices whenever there is one to show, and only then."""

import html
import re
import threading
from datetime import timedelta
from socketserver import TCPServer

import pytest
from django.utils import timezone

from agentdebug.access import accounts
from agentdebug.sdk import Ledger
from checkpoints.forks.models import Fork
from checkpoints.production.models import Repair, Resume
from checkpoints.production.quarantine import lifecycle as quarantines
from tests.support.orders import Orders
from tests.support.site import text_of


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.full)])
def orders(request, tmp_path):
    return Orders(tmp_path, request.getfixturevalue("postgres").create() if request.param == "postgres" else None)


@pytest.fixture
def threads(site, orders):
    started = [orders.start("checkout", cents=0) for _ in range(2)]
    site.serve(orders.url)
    return started


def notices(site, thread):
    """None if the page does not ask for them."""
    asked = re.search(r'id="notices"[^>]*hx-get="([^"]+)', site.get("/sources/default/thread", id=thread).text)
    return asked and text_of(site.client.get(html.unescape(asked[1])))


@pytest.mark.parametrize("model", [Repair, Resume, Fork])
def test_a_record_of_this_thread_in_this_source(model, site, threads):
    thread, other = threads
    alike = {"state": "failed", "created_by": accounts.shell_user(), "expires_at": timezone.now() + timedelta(days=1)}
    model.objects.create(source="default", thread_id=thread, **alike)
    model.objects.create(source="elsewhere", thread_id=other, **alike)
    assert model.__name__ in notices(site, thread)
    assert notices(site, other) is None


def test_our_quarantine_while_it_lasts(site, threads):
    thread, other = threads
    quarantines.quarantine("default", thread, "under investigation", by=accounts.shell_user())
    assert "Quarantined under investigation" in notices(site, thread)
    assert notices(site, other) is None
    quarantines.release("default", thread, by=accounts.shell_user())
    assert notices(site, thread) is None


def test_the_quarantine_of_an_application(site, orders, threads):
    thread, other = threads
    assert notices(site, thread) is None  # and there is no ledger yet
    Ledger(orders.url).quarantine(thread, "fraud check")
    assert "Quarantined fraud check" in notices(site, thread)
    assert notices(site, other) is None


def test_a_ledger_that_cannot_be_read_may_hide_a_quarantine(site, orders, threads, tmp_path):
    (broken := tmp_path / "ledger.sqlite").write_text("This is no database." * 100)
    site.serve(orders.url, ledger=str(broken))
    assert notices(site, threads[0]) is not None


def test_a_ledger_that_is_down_is_not_waited_for_twice(site, orders, threads):
    knocks = []
    with TCPServer(("127.0.0.1", 0), lambda *_: knocks.append(1)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site.serve(orders.url, ledger=f"postgresql://127.0.0.1:{server.server_address[1]}/ledger?sslmode=disable")
        knocks.clear()
        site.thread(threads[0])
        server.shutdown()
    assert len(knocks) == 1
