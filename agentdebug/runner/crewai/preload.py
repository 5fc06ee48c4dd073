"""Imports CrewAI in the fork server, which is outside the sandbox.

As it loads, CrewAI reads the nearest `.env` file, makes folders and a key under HOME, and starts its telemetry.
"""

import importlib
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress

QUIET = {
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
}
# Its other parts may start a database or a thread as they load.
_SAFE = ("crewai.llms.providers.openai", "crewai.llms.providers.anthropic", "crewai.project", "crewai.flow")


def preload(modules: Sequence[str]) -> None:
    """Imports CrewAI if a runner has. A fork server for production keeps its own settings, and is left alone."""
    wanted = [name for name in modules if name == "crewai" or (name.startswith(_SAFE) and "__main__" not in name)]
    if not (wanted and os.environ.get("AGENTDEBUG_SANDBOX")):
        return
    before = dict(os.environ)
    with suppress(Exception), tempfile.TemporaryDirectory(prefix="agentdebug-") as home:
        dotenv = vars(importlib.import_module("dotenv"))
        load, dotenv["load_dotenv"] = dotenv["load_dotenv"], lambda *_, **__: False
        try:
            for name in [name for name in before if name.startswith(("XDG_", "CREWAI_"))]:
                del os.environ[name]
            os.environ.update(QUIET, HOME=home, OPENBLAS_NUM_THREADS="1")
            for name in ("crewai", *wanted, f"{__package__}.jobs"):
                if name not in sys.modules:
                    importlib.import_module(name)
        finally:
            dotenv["load_dotenv"] = load
            os.environ.clear()
            os.environ.update(before)
            tempfile.tempdir = None
