"""Queries that are built once. The ORM takes longer to build a small query than the database takes to answer it."""

from collections.abc import Callable
from datetime import datetime
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from django.db import DEFAULT_DB_ALIAS, connection
from django.db.models import Expression, QuerySet, Value

from agentdebug.core.fields import escaped

P = ParamSpec("P")
Row = TypeVar("Row")


def built_once(build: Callable[P, QuerySet[Any, Row]]) -> Callable[P, list[Row]]:
    """Turns a function that builds a query into one that gives its rows.

    `build` runs once, with a placeholder for each argument, so whatever varies must be an argument, the time too.
    Arguments are positional: text, numbers or times, never None. Rows are whole models or `values_list` tuples.
    """
    query: _Query | None = None

    @wraps(build)
    def rows(*arguments: Any) -> list[Row]:
        nonlocal query
        if query is None:
            slots = [_Slot(place, Value(argument).output_field) for place, argument in enumerate(arguments)]
            query = _Query(cast(Callable[..., QuerySet[Any]], build)(*slots))
        return query.rows([_stored(argument) for argument in arguments])

    return cast(Callable[P, list[Row]], rows)


class _Slot(Expression):
    def __init__(self, place: int, field: Any) -> None:
        super().__init__(field)
        self.place = place

    def as_sql(self, *_: Any, **__: Any) -> tuple[str, Any]:
        return "%s", [self]


class _Query:
    def __init__(self, queryset: QuerySet[Any]) -> None:
        if queryset.query.select_related:
            raise TypeError("A query that is built once cannot use select_related.")
        self._model = queryset.model if queryset.query.default_cols else None
        # `connection` stands for the calling thread's own, so threads can share the compiler.
        self._compiler: Any = queryset.query.get_compiler(connection=cast(Any, connection))
        self._sql, self._params = self._compiler.as_sql()

    def rows(self, arguments: list[Any]) -> list[Any]:
        with connection.cursor() as cursor:
            cursor.execute(self._sql, [arguments[p.place] if isinstance(p, _Slot) else p for p in self._params])
            fetched = [row[: self._compiler.col_count] for row in cursor.fetchall()]
        rows = self._compiler.results_iter([fetched], tuple_expected=True)
        return list(map(self._instance, rows) if self._model else rows)

    def _instance(self, row: tuple[Any, ...]) -> Any:
        assert self._model
        places = self._compiler.klass_info["select_fields"]
        names = [self._compiler.select[place][0].target.attname for place in places]
        instance = self._model.from_db(DEFAULT_DB_ALIAS, names, [row[place] for place in places])
        for name, place in self._compiler.annotation_col_map.items():
            setattr(instance, name, row[place])
        return instance


def _stored(argument: Any) -> Any:
    if isinstance(argument, datetime):
        return connection.ops.adapt_datetimefield_value(argument)
    return escaped(argument) if isinstance(argument, str) else argument
