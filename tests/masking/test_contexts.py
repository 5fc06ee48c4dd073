"""The secrets of a resume's context, which the index has to know before it stores the resume's error."""

import pytest

from agentdebug.access.accounts import shell_user
from agentdebug.core.fields import key_of
from checkpoints.production.models import Resume
from checkpoints.production.resumes import contexts


@pytest.mark.django_db
def test_a_new_resumes_secret_is_known_within_the_same_second(monkeypatch):
    monkeypatch.setattr(contexts, "time", type("Clock", (), {"monotonic": staticmethod(lambda: -1)}))
    assert "q7Zp4Lm9" not in contexts.secrets_given("store", "t")
    Resume.objects.create(
        store=key_of("store"), thread_id="t", created_by=shell_user(), context={"password": "q7Zp4Lm9"}
    )
    assert "q7Zp4Lm9" in contexts.secrets_given("store", "t")
