from typing import Any

from django.db import migrations

_STATEMENTS = {
    "sqlite": [
        "CREATE VIRTUAL TABLE threads_text USING fts5(words, detail = none, tokenize = \"ascii tokenchars '_'\")",
    ],
    "postgresql": [
        "CREATE TABLE threads_text (rowid bigint PRIMARY KEY, words tsvector NOT NULL)",
        "CREATE INDEX threads_text_words ON threads_text USING gin (words) WITH (gin_pending_list_limit = 256)",
    ],
}


def create_table(_: Any, schema_editor: Any) -> None:
    for statement in _STATEMENTS[schema_editor.connection.vendor]:
        schema_editor.execute(statement)


class Migration(migrations.Migration):
    dependencies = [("threads", "0001_initial")]
    operations = [migrations.RunPython(create_table)]
