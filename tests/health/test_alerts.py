"""The webhook, against a server on loopback. test_survival.py kills its sender."""

import base64
import json
import time
from datetime import timedelta
from urllib.parse import urlsplit

import pytest
from django.db.models.functions import Now
from django.urls import reverse
from django.utils import timezone

from agentdebug.access import accounts
from agentdebug.config.alerts import AlertsConfig
from agentdebug.health import alerts, webhook
from agentdebug.health.models import Alert
from agentdebug.runs import execution
from agentdebug.runs.models import Run
from checkpoints.production.models import Batch, Prune, Resume
from checkpoints.threads.models import Group, SourceIndex
from ledger import settlements
from ledger.models import Compensation
from tests.support import webhooks
from tests.support.orders import Orders
from tests.support.site import text_of
from tests.support.stores import FIXTURES


@pytest.fixture
def receiver():
    with webhooks.webhook() as receiver:
        yield receiver


@pytest.fixture
def announce(receiver):
    def announce(**changes):
        options = AlertsConfig(**{"url": receiver.url, "secret": webhooks.SECRET, **changes})
        alerts.collect(options.events)
        webhook.deliver(options)

    return announce


def proposed(model=Resume, **fields):
    fields = {"source": "default", "thread_id": "ana@example.com", "reason": "her card 4242", **fields}
    return model.objects.create(state="proposed", created_by=accounts.shell_user(), **fields)


def test_each_event_is_announced_once_with_a_link_and_no_state(site, receiver, announce, tmp_path, settings):
    settings.PUBLIC_URL = "https://debug.example.com"
    orders = Orders(tmp_path)
    threads = [orders.start("trip", city="Atlantis"), orders.start("payroll", cents=13)]
    site.serve(orders.url)
    (operation,) = site.api("operations")
    resume = proposed()
    compensation = proposed(Compensation, operation_id=operation["id"])
    proposed(expires_at=timezone.now() - timedelta(seconds=1))
    for _ in range(3):
        announce()

    assert len(receiver.of("new_group")) == Group.objects.filter(severity="problem").count() > 1
    assert Group.objects.filter(severity="note").exists()
    its_page = f"https://debug.example.com/sources/default/ledger/{operation['id']}"
    assert [message["url"] for message in receiver.of("unknown_operation")] == [its_page]
    reviews = {message["url"] for message in receiver.of("awaiting_review")}
    paths = f"/resumes/{resume.pk}", f"/compensations/{compensation.pk}"
    assert reviews == {f"https://debug.example.com{path}" for path in paths}
    assert its_page.endswith(site.get(paths[1], 302).url)
    assert len(set(receiver.attempts)) == len(receiver.attempts)
    for state in (*threads, "Atlantis", "lost on the way", "ana@", "her card"):
        assert state not in json.dumps(receiver.taken)
    (hotel,) = [message for message in receiver.taken if "Failed at `book_hotel`" in message["text"]]
    assert f"<{hotel['url']}|" in hotel["text"]
    assert threads[0] in text_of(site.client.get(urlsplit(hotel["url"])._replace(scheme="", netloc="").geturl()))


def test_an_operation_id_that_may_hold_a_thread_id_is_not_linked(site, receiver, announce):
    site.serve(FIXTURES / "temporal" / "refunds")
    announce(events=("unknown_operation",))
    assert {message["url"].partition("/sources/")[2] for message in receiver.taken} == {
        "default/ledger?state=unsettled"
    }
    threads = {operation["thread_id"] for operation in site.api("operations")}
    assert threads and not [thread for thread in threads if thread in json.dumps(receiver.taken)]


def test_a_group_that_comes_and_goes_is_news_once_an_hour(site, receiver, announce, tmp_path):
    orders = Orders(tmp_path)

    def fail_and_recover():
        thread = orders.start("checkout", cents=0)
        site.serve(orders.url)
        announce()
        assert "nothing to charge" in site.get("/api/v1/inbox").json()["groups"][0]["message"]
        orders.invoke(thread, {"cents": 5})
        site.serve(orders.url)
        inbox = site.get("/api/v1/inbox").json()
        assert (inbox["groups"], inbox["totals"]["troubled"]) == ([], 0)
        return len(receiver.of("new_group"))

    assert (fail_and_recover(), fail_and_recover()) == (1, 1)
    Group.with_emptied.update(latest=time.time() - 3601)
    assert fail_and_recover() == 2


def test_an_operation_that_is_unknown_again_is_announced_again(site, receiver, announce, tmp_path):
    thread = (orders := Orders(tmp_path)).start("payroll", cents=13)
    site.serve(orders.url, allow_writes=True)
    announce()
    by = accounts.shell_user()
    asked = settlements.settle("default", site.api("operations")[0]["id"], "failed", None, "not sent", by=by)
    settlements.approve(asked, asked.digest, by=accounts.find_user("admin"))
    execution.execute(Run.objects.get(kind="settle").pk)
    orders.invoke(thread, None)
    SourceIndex.objects.update(marks={})
    site.serve(orders.url)
    announce()
    assert len({message["id"] for message in receiver.of("unknown_operation")}) == 2


def test_a_batch_is_one_alert(db, receiver, announce):
    batch, prune = proposed(Batch, per_minute=1), proposed(Prune)
    proposed(batch=batch), proposed(batch=batch)
    announce()
    assert [urlsplit(message["url"]).path for message in receiver.taken] == [
        reverse("batch", args=[batch.pk]),
        reverse("prune", args=[prune.pk]),
    ]


def test_a_name_cannot_mention_anyone(site, receiver, announce, tmp_path):
    orders = Orders(tmp_path)
    orders.start("checkout", cents=0)
    site.serve(orders.url)
    Group.objects.update(node="` <!channel>\n<https://evil.test|here>")
    announce(events=("awaiting_review",))
    assert receiver.taken == []
    announce()
    assert receiver.taken[0]["text"].count("<") == 1


def test_a_refused_alert_is_sent_again_under_its_id(site, receiver, announce):
    proposed(), proposed()
    receiver.refusals = [(302, {"Location": receiver.url}), (429, {"Retry-After": "120"})]
    announce()
    assert "Alerts are not getting through The webhook answered 302" in text_of(site.get("/health"))
    announce()
    assert all(alert.due_at.timestamp() > time.time() + 100 for alert in Alert.objects.all())
    Alert.objects.update(due_at=Now())
    announce()
    announce()
    assert receiver.attempts == 2 * [message["id"] for message in receiver.taken]
    assert "not getting through" not in text_of(site.get("/health"))


def test_a_failure_is_explained_without_the_address_and_given_up_after_a_day(site, receiver, announce):
    proposed()
    for changes, said in [
        ({"url": receiver.url.replace("http:", "https:")}, "The webhook cannot be reached over TLS"),
        ({"url": "${UNSET_HOOK}"}, "[alerts] needs the environment variable UNSET_HOOK"),
        ({"secret": "another"}, "answered 401"),
    ]:
        announce(**changes)
        assert said in Alert.objects.get().error
        assert "hook-token" not in site.get("/api/v1/health").content.decode()
        Alert.objects.update(due_at=Now())
    Alert.objects.update(created_at=time.time() - 90_000, attempts=200)
    announce(secret="another")
    assert site.get("/api/v1/health").json()["alerts"]["dropped"] == 1


def test_a_row_is_kept_for_as_long_as_its_event(db, receiver, announce):
    receiver.key = bytes(range(32))
    secret = f"whsec_{base64.b64encode(receiver.key).decode()}"
    proposed(), proposed()
    announce(secret=secret)
    Alert.objects.update(created_at=0)
    Resume.objects.first().move(["proposed"], "rejected")
    announce(secret=secret)
    announce(secret=secret)
    assert (Alert.objects.count(), len(receiver.taken)) == (1, 2)


@pytest.mark.full
@pytest.mark.parametrize(
    ("table", "said"),
    [
        ('url = "https://hooks.test/token"', "give both url and secret"),
        ('url = "hooks.test/token"\nsecret = "s"', "url must begin with https://"),
        ('events = ["group"]', "Invalid enum value 'group'"),
    ],
)
def test_a_bad_table_stops_the_start(table, said, installation):
    (installation.folder / "agentdebug.toml").write_text(f"[alerts]\n{table}")
    error = installation.run("serve", status=2).stderr
    assert said in error
    assert "token" not in error
