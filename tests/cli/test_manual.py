"""The manual names all that there is, its links lead somewhere, and its tutorial works."""

import re
import subprocess
import tomllib
from typing import get_args

import msgspec
import pytest

from agentdebug import config
from tests.support import reference
from tests.support.dashboard import COMMAND
from tests.support.installs import ROOT

PAGES = {file: file.read_text() for file in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]}
MANUAL = "\n".join(PAGES.values())
REWRITE = "Run `python -m tests.support.reference`."
INTERNAL = {"AGENTDEBUG_DEMO", "AGENTDEBUG_SCRATCH_LEDGER", "AGENTDEBUG_LEASE"}  # one process tells another


def test_every_command_and_flag_is_documented():
    sections = PAGES[ROOT / "docs/commands.md"].split("\n## `")[1:]
    found = {
        re.match(r"[a-z -]+", section)[0].strip(): set(re.findall(r"`(--[\w-]+)", section)) for section in sections
    }
    flags = {
        name: {option.opts[0] for option in reference.options_of(command)} for name, command in reference.commands()
    }
    assert {name: found.get(name, set()) & wanted for name, wanted in flags.items()} == flags, REWRITE
    assert found.keys() == flags.keys(), REWRITE


def test_every_route_is_documented():
    listed = re.findall(r"^\| `([A-Z]+ \S+)` \| (\w+)", PAGES[ROOT / "docs/api.md"], re.MULTILINE)
    assert set(listed) == {(route, operation["x-right"]) for route, operation in reference.routes()}, REWRITE


def keys_of(kind):
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        for field in msgspec.structs.fields(kind):
            yield from (field.encode_name, *keys_of(field.type))
    for inner in get_args(kind):
        yield from keys_of(inner)


def test_every_config_key_is_documented():
    """As a key of an example, a table's name, or code of its own."""
    keys = set(keys_of(config.Config)) - {"name", "folder", "literal"}
    assert len(keys) > 40
    assert sorted(key for key in keys if not re.search(rf"\b{key} = |[\[.]{key}[\].]|`{key}`", MANUAL)) == []


def test_every_variable_is_documented():
    code = (
        file.read_text() for folder in ("agentdebug", "checkpoints", "ledger") for file in (ROOT / folder).rglob("*.py")
    )
    variables = {name for text in code for name in re.findall(r'"(AGENTDEBUG_[A-Z_]+)"', text)}
    assert sorted(name for name in variables - INTERNAL if name not in MANUAL) == []


def test_the_config_examples_load(tmp_path, monkeypatch):
    for number, example in enumerate(re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)):
        for name, source in tomllib.loads(example).get("sources", {}).items():
            if "url" not in source:  # it shows a part of a source
                example = f"{example}\n[sources.{name}]" if f"[sources.{name}]" not in example else example
                example = example.replace(f"[sources.{name}]", f'[sources.{name}]\nurl = "a.sqlite"')
        (file := tmp_path / f"{number}.toml").write_text(example)
        monkeypatch.setenv("AGENTDEBUG_CONFIG", str(file))
        assert config.config() != config.Config(), example


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    broken = []
    for file, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            path = (file.parent / target).resolve() if target else file
            headings = re.findall(r"^#+ (.*)", PAGES.get(path, ""), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
            broken += [] if path.exists() and anchor in {"", *anchors} else [f"{file.name}: {target}#{anchor}"]
    assert broken == []
    assert [
        file.name for file in PAGES if file.parent != ROOT and f"(docs/{file.name}" not in PAGES[ROOT / "README.md"]
    ] == []


@pytest.mark.full
def test_the_tutorial(installation):
    text, folder = PAGES[ROOT / "docs/tutorial.md"], installation.folder
    (folder / "agent.py").write_text(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1])
    env = {**installation.env, "PATH": f"{COMMAND.parent}:{installation.env['PATH']}"}
    broke, found, forked = (
        subprocess.run(
            block.replace("--project .", "--project . --allow-weak-sandbox"),
            shell=True,
            cwd=folder,
            env=env,
            capture_output=True,
            text=True,
        )
        for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    )
    assert "ValueError" in broke.stderr
    assert all(word in found.stdout for word in ("failed", "smallest charge", "42")), found
    assert "charge: ran" in forked.stdout and "finished" in forked.stdout, forked
    assert not (folder / "payments.txt").exists()
    with installation.serving(
        *re.search(r"    agentdebug (serve .*)", text)[1].split(), "--allow-weak-sandbox"
    ) as served:
        api = served.api("admin")
        repair = api.create("repairs", thread_id="order-1", set={"cents": 4200}, reason="euros are not cents")
        assert api.approve("repairs", repair)["state"] == "applied"
        assert api.approve("resumes", api.create("resumes", thread_id="order-1"))["state"] == "finished"
    assert (folder / "payments.txt").read_text() == "4200\n"
