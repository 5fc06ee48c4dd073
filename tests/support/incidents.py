"""The incidents as sources of one dashboard, and as plain LangGraph sees them."""

import importlib.util
import json
import shutil
import sys
from contextlib import contextmanager
from unittest.mock import patch

from tests.support.orders import saver_at
from tests.support.stores import FIXTURES


class Incident:
    def __init__(self, slug, folder, postgres_url=None):
        self.slug, self.project = slug, folder / slug
        (recorded,) = FIXTURES.glob(f"*incidents/{slug}")
        self.project.mkdir()
        shutil.copy(recorded / "graph.py", self.project)
        (self.project / "langgraph.json").write_text('{"graphs": {"agent": "./graph.py:graph"}}')
        self.url = shutil.copy(recorded / "store.sqlite", folder / f"{slug}.sqlite")
        if postgres_url:
            _copy_threads(self.url, postgres_url)
            self.url = postgres_url

    def table(self):
        settings = {"url": str(self.url), "project": str(self.project), "allow_writes": True}
        lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
        return "\n".join([f"[sources.{self.slug}]", *lines, "sandbox = { allow_weak = true }", ""])

    @contextmanager
    def plain(self, thread_id):
        """The graph on the real saver, its module, and the thread's config."""
        spec = importlib.util.spec_from_file_location("graph", self.project / "graph.py")
        module = importlib.util.module_from_spec(spec)
        with patch.dict(sys.modules, graph=module), saver_at(self.url) as saver:
            spec.loader.exec_module(module)
            yield module.build(saver), module, {"configurable": {"thread_id": thread_id}}


def _copy_threads(source_url, target_url):
    """Through the savers themselves, so that the rows are what PostgresSaver writes."""
    with saver_at(source_url) as source, saver_at(target_url) as target:
        rows = source.conn.execute("SELECT checkpoint_id, task_id, task_path FROM writes").fetchall()
        paths = {(checkpoint_id, task_id): path for checkpoint_id, task_id, path in rows}
        for saved in reversed(list(source.list(None))):
            first = {"configurable": {**saved.config["configurable"], "checkpoint_id": None}}
            target.put(
                saved.parent_config or first, saved.checkpoint, saved.metadata, saved.checkpoint["channel_versions"]
            )
            for task_id in dict.fromkeys(task for task, _, _ in saved.pending_writes):
                writes = [(channel, value) for task, channel, value in saved.pending_writes if task == task_id]
                writes.sort(key=lambda write: write[0] == "__error__")  # a router raises after its node has written
                target.put_writes(saved.config, writes, task_id, paths[saved.checkpoint["id"], task_id])
