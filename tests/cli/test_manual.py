"""The manual names all that there is, its links lead somewhere, and its tutorial works."""

import ast
import json
import re
import subprocess
import tomllib
from typing import get_args, get_origin

import msgspec
import pytest

from agentdebug import config
from checkpoints.production.models import Repair, Resume
from tests.support import reference
from tests.support.dashboard import COMMAND
from tests.support.installs import ROOT

PAGES = {file: file.read_text() for file in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]}
MANUAL = "\n".join(PAGES.values())
REWRITE = "Run `python -m tests.support.reference`."
SET_BY_THE_LOADER = {"name", "folder", "literal"}
CODE = [file for folder in ("agentdebug", "checkpoints", "ledger") for file in (ROOT / folder).rglob("*.py")]
TEMPLATES = [file for file in (ROOT / "templates").rglob("*") if file.is_file()]


def page(name):
    return PAGES[ROOT / f"docs/{name}.md"]


def test_every_command_and_flag_is_documented():
    sections = page("commands").split("\n## `")[1:]
    found = {
        re.match(r"[a-z -]+", section)[0].strip(): set(re.findall(r"`(--[\w-]+)", section)) for section in sections
    }
    flags = {
        name: {option.opts[0] for option in reference.options_of(command)} for name, command in reference.commands()
    }
    assert {name: found.get(name, set()) & wanted for name, wanted in flags.items()} == flags, REWRITE
    assert found.keys() == flags.keys(), REWRITE


def test_every_route_is_documented():
    listed = re.findall(r"^\| `([A-Z]+ \S+)` \| (\w+)", page("api"), re.MULTILINE)
    assert set(listed) == {(route, operation["x-right"]) for route, operation in reference.routes()}, REWRITE


def tables_of(kind, place=""):
    """Yields the heading and the fields of each table that agentdebug.toml may have under `place`."""
    if get_origin(kind) is dict:
        yield from tables_of(get_args(kind)[1], f"{place}.NAME")
    elif get_origin(kind) is list:
        yield from ((f"[{heading}]", fields) for heading, fields in tables_of(get_args(kind)[0], place))
    elif isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        fields = [field for field in msgspec.structs.fields(kind) if field.name not in SET_BY_THE_LOADER]
        if place:
            yield f"[{place}]", fields
        for field in fields:
            if not (place and field.name == "policy"):  # a source's policy has the keys of the top-level one
                yield from tables_of(field.type, f"{place}.{field.name}".lstrip("."))
    else:
        for inner in get_args(kind):
            yield from tables_of(inner, place)


def test_the_configuration_page_lists_every_key_under_its_table_with_its_default():
    sections = re.findall(r"^### `(\S+)`\n(.*?)(?=^##)", page("configuration"), re.MULTILINE | re.DOTALL)
    listed = {
        heading: dict(re.findall(r"^\| `(\w+)` \| [^|]+ \| ([^|]+) \| [^|]+ \|$", text, re.MULTILINE))
        for heading, text in sections
    }
    tables = dict(tables_of(config.Config))
    assert {heading: set(rows) for heading, rows in listed.items()} == {
        heading: {field.name for field in fields} for heading, fields in tables.items()
    }
    for heading, fields in tables.items():
        for field in fields:
            shown = listed[heading][field.name]
            if field.required:
                assert shown == "required", (heading, field.name)
            elif field.default in (None, "", msgspec.NODEFAULT):  # the page says in words what applies then
                assert shown != "required" and not shown.startswith("`"), (heading, field.name)
            else:
                assert shown == f"`{json.dumps(field.default)}`", (heading, field.name)


def test_the_configuration_page_lists_every_variable():
    first_cells = " ".join(re.findall(r"^\| (`[^|]+) \|", page("configuration"), re.MULTILINE))
    listed = set(re.findall(r"`([A-Z0-9_]+)`", first_cells))
    code = "\n".join(file.read_text() for file in [*CODE, *TEMPLATES] if file.parent.name != "demo")
    ours = set(re.findall(r'"(AGENTDEBUG(?:_[A-Z_]+)?)"', code))
    others = set(re.findall(r'(?:os\.environ\.get\(|os\.getenv\(|os\.environ\[)"([A-Z0-9_]+)"(?!\] =)', code))
    assert {name for name in listed if name.startswith("AGENTDEBUG")} == ours
    assert "LANGGRAPH_AES_KEY" in others and others - listed == set()


def test_the_tested_versions_are_the_pinned_ones():
    pins = "\n".join((ROOT / name).read_text() for name in ("requirements.lock", "Makefile"))
    named = set(re.findall(r"`(\S+==\S+)`", page("tested")))
    assert named and named - set(re.findall(r"[\w\[\]-]+==[\w.]+", pins)) == set()


@pytest.mark.parametrize("model", [Repair, Resume])
def test_the_state_diagram_and_its_table_agree_with_the_model(model):
    section = page("concepts").split(f"## The life of a {model.__name__.lower()}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| [^|]+\. \|(.*)\|$", section, re.MULTILINE)
    assert {state: set(re.findall(r"\w+", following)) for state, following in rows} == {
        state: set(model.transitions.get(state, ())) for state in model.states.values
    }
    box_of = {state: state for state in model.states.values}
    for label, box in re.findall(r'state "(.*)" as (\w+)', section):  # one box stands for several endings
        box_of |= dict.fromkeys(re.split(", | or ", label), box)
    assert set(box_of) == set(model.states.values)
    assert set(re.findall(r"(\w+) --> (\w+)", section)) == {
        (box_of[state], box_of[following]) for state in model.transitions for following in model.transitions[state]
    }


def test_troubleshooting_quotes_the_products_own_messages():
    """An ellipsis stands for a part that varies. The parts around it must stand in one file, in that order."""
    texts = [file.read_text() for file in TEMPLATES]
    for file in CODE:
        nodes = [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Constant)]
        nodes.sort(key=lambda node: (node.lineno, node.col_offset))
        texts.append("\n".join(node.value for node in nodes if isinstance(node.value, str)))
    quotes = re.findall(r"^> (.*)", page("troubleshooting"), re.MULTILINE)
    patterns = {quote: ".*".join(re.escape(part.strip()) for part in quote.strip("… ").split("…")) for quote in quotes}
    assert quotes
    assert [quote for quote in quotes if not any(re.search(patterns[quote], text, re.DOTALL) for text in texts)] == []


def test_the_config_examples_load(tmp_path, use_config):
    for number, example in enumerate(re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)):
        for name, source in tomllib.loads(example).get("sources", {}).items():
            if "url" not in source:  # it shows a part of a source
                example = f"{example}\n[sources.{name}]" if f"[sources.{name}]" not in example else example
                example = example.replace(f"[sources.{name}]", f'[sources.{name}]\nurl = "a.sqlite"')
        (file := tmp_path / f"{number}.toml").write_text(example)
        use_config(file)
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


def without_ids_and_times(text):
    text = re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<=fork-)[0-9a-f]{12}", "ID", text)
    text = re.sub(r"\d{4}-\d\d-\d\dT[\d:]{8}", "TIME", text)
    text = re.sub(r"(?<=127\.0\.0\.1:)\d+", "PORT", text)
    text = re.sub(r"Containment: \w+", "Containment: LEVEL", text)  # it depends on the machine's kernel
    return "\n".join(line.rstrip() for line in text.splitlines())


def assert_prints(printed, shown):
    """An ellipsis in the tutorial stands for any text."""
    printed, shown = without_ids_and_times(printed), without_ids_and_times(shown)
    pattern = ".*".join(map(re.escape, shown.split("…")))
    assert re.fullmatch(pattern, printed, re.DOTALL), f"The tutorial shows:\n{shown}\nThe command prints:\n{printed}"


def repair_and_resume(api, fork_id):
    """Takes the steps that the tutorial's reader takes in the browser."""
    repair = api.create("repairs", thread_id="order-1", fork=fork_id, reason="Euros are not cents")
    assert api.approve("repairs", repair)["state"] == "applied"
    assert api.get("sources/default/preflight", id="order-1")["verdict"] == "cannot_tell"
    assert api.approve("resumes", api.create("resumes", thread_id="order-1"))["state"] == "finished"


@pytest.mark.full
def test_the_tutorial(installation):
    text, folder = page("tutorial"), installation.folder
    (folder / "agent.py").write_text(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1])
    env = {**installation.env, "PATH": f"{COMMAND.parent}:{installation.env['PATH']}", "PYTHONUNBUFFERED": "1"}
    transcript = "".join(re.findall(r"```console\n(.*?)```", text, re.DOTALL))
    printed = ""
    for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", transcript, re.MULTILINE):
        command = command.replace("--project .", "--project . --allow-weak-sandbox")
        if command.startswith("agentdebug serve"):
            assert not (folder / "payments.txt").exists()
            with installation.serving(*command.split()[1:]) as served:
                assert_prints(served.output(), shown)
                repair_and_resume(served.api("admin"), re.search(r"fork-\w+", printed)[0])
        else:
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            printed = subprocess.run(command, shell=True, cwd=folder, env=env, **output).stdout
            assert_prints(printed, shown)
    assert (folder / "payments.txt").read_text() == "4200\n"
