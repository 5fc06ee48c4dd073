"""Sends the waiting alerts. Each is a message that Slack accepts, signed as Standard Webhooks describes."""

import base64
import binascii
import hmac
import html
import json
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

from django.db.models import Case, F, When
from django.db.models.functions import Now

from agentdebug import config
from agentdebug.access.accounts import site_url
from agentdebug.config.alerts import AlertsConfig
from agentdebug.config.variables import expand
from agentdebug.core.errors import BadInput, Problem
from agentdebug.core.http import Client
from agentdebug.health import alerts
from agentdebug.health.models import Alert
from agentdebug.health.surveys import DAY
from agentdebug.runs import dispatch
from agentdebug.runs.leases import Lease

_TIMEOUT_SECONDS = 5
_LONGEST_PAUSE_SECONDS = 300
_AT_A_TIME = 5


class _NotTaken(Problem):
    """Says that the webhook refused an alert. The message omits the URL, with which anyone could post to Slack."""

    def __init__(self, message: str, wait: float = 0) -> None:
        super().__init__(message)
        self.wait = wait


def announce() -> None:
    if (options := config.config().alerts).url:
        alerts.collect(options.events)
        deliver(options)


def deliver(options: AlertsConfig) -> None:
    """Sends a few alerts that are due. Those about inbox groups go last, as a first index may bring hundreds."""
    due = Alert.objects.filter(state="waiting", due_at__lte=Now())
    for alert in due.order_by(Case(When(event="new_group", then=1), default=0), "attempts", "pk")[:_AT_A_TIME]:
        if dispatch.draining.is_set():
            return
        lease = Lease(Alert.objects.filter(pk=alert.pk, state="waiting"))
        if lease.take(attempts=F("attempts") + 1) and not _attempt(alert, lease, options):
            return


def _attempt(alert: Alert, lease: Lease, options: AlertsConfig) -> bool:
    try:
        with lease.kept():
            _post(alert, options)
    except Problem as problem:
        wait = min(max(2 ** min(alert.attempts, 10), getattr(problem, "wait", 0)), _LONGEST_PAUSE_SECONDS)
        hopeless = time.time() - alert.created_at > DAY and alert.attempts >= 10
        lease.release(wait, state="dropped" if hopeless else "waiting", error=str(problem))
        if getattr(problem, "wait", 0):  # it asked that of all our messages
            later = Now() + timedelta(seconds=wait)
            Alert.objects.filter(state="waiting", due_at__lt=later).update(due_at=later)
        return False
    lease.release(0, state="delivered", error="")
    return True


def _post(alert: Alert, options: AlertsConfig) -> None:
    url, secret = expand([options.url, options.secret], "[alerts]")
    body, sent_at = json.dumps(_message(alert)).encode(), str(int(time.time()))
    signed = hmac.digest(_key(secret), f"{alert.key}.{sent_at}.".encode() + body, "sha256")
    headers = {
        "Content-Type": "application/json",
        "webhook-id": alert.key,
        "webhook-timestamp": sent_at,
        "webhook-signature": f"v1,{base64.b64encode(signed).decode()}",
    }
    with closing(Client("The webhook", _TIMEOUT_SECONDS, proxied=True)) as client:
        answer = client.send("POST", url, headers, data=body)
        answer.close()
    if not 200 <= answer.status < 300:
        wait = answer.headers.get("Retry-After", "")
        raise _NotTaken(f"The webhook answered {answer.status}.", float(wait) if wait.isdecimal() else 0)


def _key(secret: str) -> bytes:
    try:
        key = base64.b64decode(secret[6:] + "==") if secret.startswith("whsec_") else secret.encode()
    except (binascii.Error, ValueError):
        raise BadInput("The secret of [alerts] begins with whsec_, so the rest must be base64.") from None
    if not key:
        raise BadInput("The secret of [alerts] is empty.")
    return key


def _message(alert: Alert) -> dict[str, object]:
    url = site_url() + alert.path
    at = datetime.fromtimestamp(alert.created_at, UTC).isoformat(timespec="seconds")
    # Escaped, a name cannot be a mention or a link in Slack.
    text = f"{html.escape(alert.text, quote=False)} <{html.escape(url, quote=False)}|Open it>"
    details = {"id": alert.key, "event": alert.event, "source": alert.source, "url": url, "at": at}
    return {"text": text, "unfurl_links": False, **details}
