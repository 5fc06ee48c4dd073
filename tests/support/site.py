import html
import re

from agentdebug import config
from agentdebug.access import accounts
from checkpoints.threads.index.heads import index_of
from checkpoints.threads.index.upkeep import refresh
from tests.support.stores import store_at


def text_of(response):
    """What a person reads."""
    visible = re.sub(r"<(script|dialog)\b.*?</\1>", "", response.content.decode(), flags=re.DOTALL)
    visible = re.sub(r"</?(?:code|b|mark|a)\b[^>]*>", "", visible)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", visible)).split())


class Site:
    def __init__(self, client):
        self.client = client
        self.sign_in("admin")

    def sign_in(self, role):
        user = accounts.add_user(role, role, None, by=accounts.shell_user())
        self.client.force_login(user)
        self.client.defaults["HTTP_AUTHORIZATION"] = f"Bearer {accounts.issue('token', user, by=accounts.shell_user())}"

    def serve(self, url, **options):
        self.store = store_at(url, **options)
        config.use_sources({"default": self.store.config})
        # The index rests between two looks at a source, for longer on a slow machine. A test needs it to look now.
        index = index_of(self.store)
        for mark in index.marks.values():
            if isinstance(mark, dict) and "costs" in mark:
                mark.update(at=0, pulse=None)
        index.save(update_fields=["marks"])
        while refresh(self.store):
            pass

    def get(self, path, /, expect=200, **query):
        response = self.client.get(path, query)
        assert response.status_code == expect, text_of(response)
        return response

    def thread(self, thread_id, **query):
        return text_of(self.get("/sources/default/thread", id=thread_id, **query))

    def api(self, path, /, expect=200, **query):
        return self.get(f"/api/v1/sources/default/{path}", expect, **query).json()
