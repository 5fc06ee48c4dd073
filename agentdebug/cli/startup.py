"""Starts Django for a command."""

import fcntl
import os
from pathlib import Path

from agentdebug import config
from agentdebug.core import home
from agentdebug.core.environment import aes_key
from agentdebug.core.errors import BadInput, Unavailable


def start(*, migrate: bool = False) -> None:
    """Sets Django up, and makes sure that agentdebug's own database is up to date.

    The embedded database is always migrated. A shared database is migrated only if `migrate` is set, and raises
    otherwise if it is behind. The working directory changes, so resolve relative paths before you call this.
    """
    config.config()
    aes_key()
    os.environ["AGENTDEBUG_HOME"] = str(home.created())
    if path := config.config_path():
        os.environ["AGENTDEBUG_CONFIG"] = str(path)
    # Celery puts the working directory on sys.path, where a user's ledger.py would stand in for our app.
    (idle := home.directory() / "cwd").mkdir(exist_ok=True)
    os.chdir(idle)
    os.environ["DJANGO_SETTINGS_MODULE"] = "agentdebug.settings"

    import django
    from django.conf import settings
    from django.db import DatabaseError

    django.setup()
    try:
        _migrate(migrate or settings.EMBEDDED_DATABASE)
    except DatabaseError as error:
        reason = str(error).strip().partition("\n")[0].rpartition("failed: ")[2]
        where = Path(settings.DATABASES["default"]["NAME"]) if settings.EMBEDDED_DATABASE else "AGENTDEBUG_DATABASE_URL"
        raise Unavailable(f"agentdebug's own database ({where}) cannot be used: {reason.rstrip('.')}.") from None


def _migrate(allowed: bool) -> None:
    """Applies the pending migrations, or raises if there are some and that is not `allowed`."""
    from django.core.management import call_command
    from django.db import connection
    from django.db.migrations.executor import MigrationExecutor

    with (home.directory() / "migrate.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        executor = MigrationExecutor(connection)
        if executor.migration_plan(executor.loader.graph.leaf_nodes()):
            if not allowed:
                raise BadInput("The database is not up to date. Run `agentdebug migrate`.")
            call_command("migrate", verbosity=0, skip_checks=True)
