"""What a runner's process is given: nothing real in a sandbox, the agent's own settings in production."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from agentdebug import config, home
from agentdebug.access.masking import is_secret_key
from agentdebug.addresses import Address, SqliteAddress, parse_address
from agentdebug.config import SourceConfig
from agentdebug.errors import Problem
from agentdebug.projects import Project, read_env

# Model clients refuse to be constructed without a key.
_PROVIDERS = ("OPENAI", "ANTHROPIC", "AZURE_OPENAI", "GOOGLE", "GROQ", "MISTRAL", "COHERE", "DEEPSEEK", "XAI", "TAVILY")
_QUIET = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}


def sandbox_environment(source: SourceConfig, project: Project, scratch: Path) -> dict[str, str]:
    # Only production's workers need have the file, or be able to read it.
    withheld = isinstance(project.env, Path) and not (os.path.isfile(project.env) and os.access(project.env, os.R_OK))
    declared = {} if withheld else read_env(project.env)
    keys = [*(f"{provider}_API_KEY" for provider in _PROVIDERS), *filter(is_secret_key, declared)]
    chosen = source.expand(source.sandbox.env)
    return {
        "PATH": f"{project.python.parent}{os.pathsep}{os.defpath}",
        "HOME": str(scratch),
        "TMPDIR": str(scratch),
        "PYTHONUTF8": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        **dict.fromkeys(set(keys) - {"LANGGRAPH_AES_KEY"}, "unused"),
        **{name: str(value).replace("{scratch}", str(scratch)) for name, value in chosen.items()},
        **_QUIET,
        "AGENTDEBUG_SANDBOX": "1",
        "AGENTDEBUG_SCRATCH_LEDGER": str(scratch / "ledger.sqlite"),
    }


def production_environment(source: SourceConfig, project: Project) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("AGENTDEBUG_", "DJANGO_"))}
    env_file = source.production.env_file
    declared = read_env(source.path(env_file) if env_file else project.env)
    chosen = {name: str(value) for name, value in source.expand(source.production.env).items()}
    # `--env` serves the sandbox too, so a stand-in given there must not displace the real setting.
    return {**chosen, **inherited, **declared} if source.literal else {**inherited, **declared, **chosen}


def env_files(source: SourceConfig, project: Project) -> list[str]:
    found = [str(project.env)] if isinstance(project.env, Path) else []
    if source.production.env_file:
        with suppress(Problem):  # it needs a variable that this worker was not given
            found.append(str(source.path(source.production.env_file)))
    found += [str(above / ".env") for root in project.paths for above in Path(root).parents]
    found += [file for file in project.files() if os.path.basename(file).startswith(".env") or file.endswith(".env")]
    return [file for file in dict.fromkeys(found) if os.path.isfile(file)]


def private_files(source: SourceConfig) -> list[str]:
    """Stores, ledgers and our own data, which may lie inside a folder of code."""
    files = [str(home.directory()), str(config.config_path() or "")]
    for known in [source, *config.sources().values()]:
        for locate in (known.address, known.ledger_address, partial(_memory_address, known)):
            try:
                address = locate()
            except Problem:  # it needs a variable that this worker was not given
                continue
            if isinstance(address, SqliteAddress):
                files += [f"{address.path}{suffix}" for suffix in ("", "-wal", "-shm", "-journal")]
    return [file for file in files if file]


def _memory_address(source: SourceConfig) -> Address:
    return parse_address(source.expand(source.memory_url or source.url), Path(source.folder))
