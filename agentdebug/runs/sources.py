"""Decides which runs this process can take, since processes that share a database may have different sources."""

from contextlib import suppress

from django.utils.crypto import salted_hmac

from agentdebug import config
from agentdebug.config import SourceConfig
from agentdebug.core.addresses import identity
from agentdebug.core.errors import Problem
from agentdebug.runs.models import QUEUES


def key_for(source: SourceConfig, queue: str) -> str:
    """Returns a key for a source exactly as a command named it.

    The name is not enough, because every file on a command line is called `default`. For the sandbox queue, the key
    also covers the project and its options.
    """
    what = repr(source) if queue == "sandbox" else f"{source.name} {identity(source.location())}"
    return f"#{salted_hmac('agentdebug.runs', what, algorithm='sha256').hexdigest()[:32]}"


def available() -> list[str]:
    """Returns the values of `Run.needs` that this process meets."""
    found = [""]
    for source in config.sources().values():
        found.append(source.name)
        with suppress(Problem):  # it needs a variable that this worker was not given
            found += [key_for(source, queue) for queue in QUEUES]
    return found
