"""The protocol is shared by two interpreters, so it must load on both without bringing anything along."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from agentdebug.runner import protocol
from agentdebug.runner.protocol import rows
from checkpoints.history.storage import rows as stored

MODULES = sorted(Path(protocol.__file__).parent.glob("[a-z]*.py"))
ROOT = Path(protocol.__file__).parents[3]


def test_it_loads_without_libraries_and_without_the_rest_of_the_runner():
    names = [f"{protocol.__name__}.{file.stem}" for file in MODULES]
    code = (
        "import sys\n"
        f"import {', '.join(names)}\n"
        "print(*(name for name in sys.modules if name.startswith('agentdebug.runner.')))"
    )
    loaded = subprocess.run([sys.executable, "-S", "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert sorted(loaded.stdout.split()) == [protocol.__name__, *names]


@pytest.mark.parametrize("file", MODULES, ids=lambda file: file.stem)
def test_it_does_not_import_what_python_3_10_lacks(file):
    assert "NotRequired" not in vars(importlib.import_module(f"{protocol.__name__}.{file.stem}"))


def test_every_type_has_a_docstring():
    classes = [node for file in MODULES for node in ast.parse(file.read_text()).body if isinstance(node, ast.ClassDef)]
    assert classes
    assert [node.name for node in classes if not ast.get_docstring(node)] == []


@pytest.mark.parametrize(
    ("described", "struct"),
    [
        (rows.CheckpointRow, stored.StoredCheckpoint),
        (rows.BlobRow, stored.StoredBlob),
        (rows.WriteRow, stored.StoredWrite),
        (rows.Rows, stored.StoredRows),
    ],
)
def test_rows_have_the_keys_of_the_structs_that_the_server_converts(described, struct):
    """The server converts rows with msgspec, which mypy cannot see through."""
    assert set(described.__annotations__) == {field.name for field in msgspec.structs.fields(struct)}


def test_the_runner_unpacks_the_bytes_that_the_server_stored():
    blob = stored.StoredBlob("", "notes", "1", "msgpack", b"\x00\xff\xfe")
    sent = msgspec.json.decode(msgspec.json.encode(blob))
    assert rows.unpacked(sent) == ("msgpack", b"\x00\xff\xfe")
    rows.repack(sent, ("json", b"\xfb"))
    assert msgspec.convert(sent, stored.StoredBlob) == stored.StoredBlob("", "notes", "1", "json", b"\xfb")
