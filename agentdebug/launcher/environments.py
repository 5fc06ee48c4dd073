"""Builds a runner's environment: placeholders in the sandbox, and the agent's own settings in production."""

import os
import re
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from agentdebug import config
from agentdebug.config import SourceConfig
from agentdebug.core import home
from agentdebug.core.addresses import Address, SqliteAddress, parse_address
from agentdebug.core.errors import Problem
from agentdebug.launcher.placeholders import with_placeholders
from agentdebug.launcher.projects import Project, read_env

_QUIET = {"OTEL_SDK_DISABLED": "true", "DO_NOT_TRACK": "1"}
_TRACING = re.compile(r"LANG(SMITH|CHAIN)_TRACING(_V2)?")
# These say where things are on the agent's own machine, or would change how the interpreter starts.
_OF_THE_MACHINE = re.compile(r"PATH|HOME|TMPDIR|VIRTUAL_ENV|(PYTHON|LD_|DYLD_|AGENTDEBUG_).*|.*[=\0].*")


def sandbox_environment(source: SourceConfig, project: Project, scratch: Path) -> dict[str, str]:
    """Returns the project's own variables without their secrets, and the few variables that the sandbox needs."""
    return {
        "PATH": f"{project.python.parent}{os.pathsep}{os.defpath}",
        "HOME": str(scratch),
        "TMPDIR": str(scratch),
        "PYTHONUTF8": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        **_declared(project.env or project.folder / ".env"),
        **_without_tracing(_chosen(source, scratch)),
        **_QUIET,
        "AGENTDEBUG_SANDBOX": "1",
        "AGENTDEBUG_SCRATCH_LEDGER": str(scratch / "ledger.sqlite"),
    }


def _chosen(source: SourceConfig, scratch: Path) -> dict[str, str]:
    """Returns the variables of the source's sandbox table, with `{scratch}` filled in."""
    return {
        name: str(value).replace("{scratch}", str(scratch)) for name, value in source.expand(source.sandbox.env).items()
    }


def _declared(env: Path | dict[str, str]) -> dict[str, str]:
    # Only production's workers need have the file, or be able to read it.
    if isinstance(env, Path) and not (os.path.isfile(env) and os.access(env, os.R_OK)):
        return {}
    own = {
        name: value for name, value in read_env(env).items() if not (_OF_THE_MACHINE.fullmatch(name) or "\0" in value)
    }
    return _without_tracing(with_placeholders(own))


def _without_tracing(variables: dict[str, str]) -> dict[str, str]:
    return {name: "false" if _TRACING.fullmatch(name) else value for name, value in variables.items()}


def env_file_texts(source: SourceConfig, project: Project, scratch: Path) -> dict[str, str]:
    """Returns the text that the agent finds in each `.env` file. Production's file and outer ones are empty."""
    chosen, texts = _without_tracing(_chosen(source, scratch)), dict.fromkeys(env_files(source, project), "")
    for file in texts.keys() & {*map(str, [project.env]), *project.files()} - set(_production_file(source)):
        with suppress(Problem):  # it is no text, and may be no `.env` file at all
            values = {name: chosen.get(name, value) for name, value in _declared(Path(file)).items()}
            escaped = {name: value.replace("\\", "\\\\").replace("'", "\\'") for name, value in values.items()}
            texts[file] = "".join(f"{name}='{value}'\n" for name, value in escaped.items())
    return texts


def caches() -> dict[str, str]:
    """Returns the folders that hold tokenizers and local models, by where a fork looks for each within scratch."""
    hub = Path(os.environ.get("HF_HOME") or Path.home() / ".cache/huggingface", "hub")
    vocabularies = os.environ.get("TIKTOKEN_CACHE_DIR") or os.environ.get("DATA_GYM_CACHE_DIR")
    found = {
        "data-gym-cache": vocabularies or os.path.join(tempfile.gettempdir(), "data-gym-cache"),
        ".cache/huggingface/hub": os.environ.get("HF_HUB_CACHE") or str(hub),
        "nltk_data": os.environ.get("NLTK_DATA") or str(Path.home() / "nltk_data"),
    }
    return {place: os.path.abspath(folder) for place, folder in found.items() if os.path.isdir(folder)}


def production_environment(source: SourceConfig, project: Project) -> dict[str, str]:
    """Returns the worker's own variables together with those of the project and of the source's production table."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("AGENTDEBUG_", "DJANGO_"))}
    env_file = source.production.env_file
    declared = read_env(source.path(env_file) if env_file else project.env)
    chosen = {name: str(value) for name, value in source.expand(source.production.env).items()}
    # `--env` serves the sandbox too, so a stand-in given there must not displace the real setting.
    return {**chosen, **inherited, **declared} if source.literal else {**inherited, **declared, **chosen}


def env_files(source: SourceConfig, project: Project) -> list[str]:
    """Returns every `.env` file that the agent might load, so that the sandbox can hide it."""
    found = [*([str(project.env)] if isinstance(project.env, Path) else []), *_production_file(source)]
    found += [str(above / ".env") for root in project.paths for above in Path(root).parents]
    found += filter(is_env_file, project.files())
    return [file for file in dict.fromkeys(found) if os.path.isfile(file)]


def is_env_file(file: str) -> bool:
    return os.path.basename(file).startswith(".env") or file.endswith(".env")


def _production_file(source: SourceConfig) -> list[str]:
    with suppress(Problem):  # it needs a variable that this worker was not given
        return [str(source.path(source.production.env_file))] if source.production.env_file else []
    return []


def private_files(source: SourceConfig) -> list[str]:
    """Returns the files of sources and ledgers, and agentdebug's own data. Any of them may lie among the code."""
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
