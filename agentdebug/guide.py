"""The demo's guide, with its three stories and the refunds that its payment provider has really paid."""

import json

from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from agentdebug import config
from agentdebug.access.roles import requires
from agentdebug.core.errors import NotFound
from agentdebug.web.shortcuts import link

WRONG_AMOUNT, KILLED = "support-1030", "support-1031"


@requires("viewer")
def stories(request: HttpRequest) -> HttpResponse:
    if not settings.DEMO:
        raise NotFound("The guide is part of the demo. Start it with `agentdebug demo`.")
    shop = config.source("shop")
    book = shop.path(shop.url).with_name("refunds.jsonl")
    refunds = [json.loads(line) for line in book.read_text().splitlines()]
    path = "messages[3].tool_calls[0].args.cents"
    context = {
        "find": link("thread", "shop", id=WRONG_AMOUNT, tab="origin", path=path),
        "edit": link("thread", "shop", id=WRONG_AMOUNT, tab="conversation"),
        "killed": link("thread", "shop", id=KILLED),
        "refunds": len(refunds),
        "paid": {
            order: [refund for refund in refunds if refund["order_id"] == order] for order in ("B-42", "A-64")
        }.items(),
    }
    return render(request, "_guide.html", context)
