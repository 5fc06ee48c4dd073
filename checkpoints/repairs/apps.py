from django.apps import AppConfig


class RepairsConfig(AppConfig):
    name = "checkpoints.repairs"

    def ready(self) -> None:
        from checkpoints.repairs import repairing, resuming  # noqa: F401  (they register their runs)
