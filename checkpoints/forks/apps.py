from django.apps import AppConfig


class ForksConfig(AppConfig):
    name = "checkpoints.forks"

    def ready(self) -> None:
        from checkpoints.forks import running  # noqa: F401  (registers its run and its source)
