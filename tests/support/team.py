"""People with tokens, made through the API, and the waits that batches and retention need."""

import itertools

from tests.support.dashboard import Api
from tests.support.servers import wait_for

_numbers = itertools.count()


def person(dashboard, role, **grant):
    """With a grant, the role is that of the grant alone."""
    admin, name = dashboard.api("admin"), f"person-{next(_numbers)}"
    admin.post("users", 201, name=name, role="none" if grant else role)
    api = Api(dashboard.url, admin.post("tokens", 201, user=name)["token"])
    api.name, api.grant = name, grant and admin.post("grants", 201, user=name, role=role, **grant)
    return api


def reached(api, kind, record, *states):
    def now():
        found = api.get(f"{kind}/{record['id']}")
        return found["state"] in states and found

    return wait_for(now, 120, f"{kind} {record['id']} to be {' or '.join(states)}")


def approved(api, kind, record, *states):
    api.post(f"{kind}/{record['id']}/approve", digest=record["digest"])
    return reached(api, kind, record, *states)
