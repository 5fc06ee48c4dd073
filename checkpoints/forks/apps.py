from django.apps import AppConfig


class ForksConfig(AppConfig):
    name = "checkpoints.forks"

    def ready(self) -> None:
        from checkpoints.forks import replaying, running  # noqa: F401  (they register their runs)
