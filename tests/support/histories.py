"""Short questions to a site that serves another framework's history."""

import json

from hypothesis import strategies as st

from agentdebug.masking import mask
from checkpoints.doctor.case import Case
from checkpoints.doctor.diagnosis import diagnose
from checkpoints.history.queries.entries import entries
from ledger import operations as ledger


def statuses(site):
    return {thread["thread_id"]: thread["status"] for thread in site.api("threads")["threads"]}


def steps(site, thread_id, **query):
    """Oldest first."""
    return site.api("history", id=thread_id, values=True, **query)["steps"][::-1]


def operations(site, **query):
    """Oldest first."""
    return [(found["tool"], found["state"]) for found in reversed(site.api("operations", **query))]


def findings(site, thread_id):
    return [(found["check"], found["severity"]) for found in site.api("thread", id=thread_id)["findings"]]


def damaged(value, data, depth):
    """With one part, at most that deep, dropped or replaced."""
    if not depth or not value or type(value) not in (dict, list):
        return data.draw(st.sampled_from([None, "", "\ud800", 0, -1, 1e400, [], [1], {}, {"name": []}]))
    copy, key = value.copy(), data.draw(st.sampled_from(list(value) if type(value) is dict else range(len(value))))
    if data.draw(st.integers(0, 5)):
        copy[key] = damaged(value[key], data, depth - 1)
    else:
        del copy[key]
    return copy


def read_everything(store):
    """The number of threads. All that is read must be fit to send."""
    with store.catalogue() as (catalogue, reader):
        for thread_id in catalogue.thread_ids():
            found = list(entries(reader, catalogue.window(thread_id, "", None, 1000), values=True))
            found += [finding.as_json() for finding in diagnose(Case(reader, thread_id, mask))]
            found += [ledger.describe(store.name, call) for call in ledger.of_thread(store.config, thread_id)]
            json.dumps(found, ensure_ascii=False, allow_nan=False).encode()
        return len(catalogue.thread_ids())
