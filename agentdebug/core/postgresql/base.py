"""Django's backend for our own database. A process that freezes or loses its host must not keep its locks."""

from typing import Any

from django.db import Error
from django.db.backends.postgresql import base


class DatabaseWrapper(base.DatabaseWrapper):
    migrating = False

    def prepare_database(self) -> None:
        """Lifts the limit for `migrate`, which calls this. On a slow host it can think for long between statements."""
        super().prepare_database()
        self.migrating = True

    def set_autocommit(self, autocommit: bool, *arguments: Any, **options: Any) -> None:
        super().set_autocommit(autocommit, *arguments, **options)
        if autocommit or self.migrating:
            return
        try:
            with self.cursor() as cursor:  # local: through PgBouncer, a session's setting would reach other clients
                cursor.execute("SET LOCAL idle_in_transaction_session_timeout = '10s'")
        except Error:
            self.close()  # `atomic` has not been entered yet, so nothing else would end the transaction
            raise
