"""Which runs this process can take. Commands and dashboards that share a database need not share their sources."""

from contextlib import suppress

from django.utils.crypto import salted_hmac

from agentdebug import config
from agentdebug.config import SourceConfig
from agentdebug.core.addresses import identity
from agentdebug.core.errors import Problem
from agentdebug.runs.models import QUEUES


def key_for(source: SourceConfig, queue: str) -> str:
    """Stands for a source as a command has it. Its name is not enough, as any file on a command line is `default`.

    A run in the sandbox also depends on the project and its options.
    """
    what = repr(source) if queue == "sandbox" else f"{source.name} {identity(source.location())}"
    return f"#{salted_hmac('agentdebug.runs', what, algorithm='sha256').hexdigest()[:32]}"


def available() -> list[str]:
    """The values of `Run.needs` that this process meets."""
    found = [""]
    for source in config.sources().values():
        found.append(source.name)
        with suppress(Problem):  # it needs a variable that this worker was not given
            found += [key_for(source, queue) for queue in QUEUES]
    return found
