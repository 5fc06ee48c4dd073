from django.apps import AppConfig


class LedgerConfig(AppConfig):
    name = "ledger"

    def ready(self) -> None:
        from ledger import compensations, settlements  # noqa: F401  (they register their runs)
