"""Asks several tables at once whether they have a row. Every page asks such things, and the answer is mostly no."""

from collections.abc import Sequence

from django.db import connection
from django.db.models import Model

from agentdebug.core.fields import escaped


def any_row(models: Sequence[type[Model]], **texts: str) -> bool:
    """Returns whether any of the models has a row with these texts in these columns."""
    # Plain SQL, as building the queries through the ORM takes twenty times as long as running them.
    where = " AND ".join(f"{column} = %s" for column in texts)
    sql = " UNION ALL ".join(f"SELECT 1 FROM {model._meta.db_table} WHERE {where}" for model in models)
    with connection.cursor() as cursor:
        cursor.execute(f"{sql} LIMIT 1", [*map(escaped, texts.values())] * len(models))
        return cursor.fetchone() is not None
