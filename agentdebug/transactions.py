"""A process that freezes or loses its host in a transaction of our own database must not keep its locks."""

from django.db import connection


def end_if_left_idle() -> None:
    """Call it in a transaction that takes a lock which others will wait for."""
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("SET LOCAL idle_in_transaction_session_timeout = '10s'")
