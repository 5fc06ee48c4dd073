from django.apps import AppConfig


class ForksConfig(AppConfig):
    name = "checkpoints.forks"

    def ready(self) -> None:
        from checkpoints.forks import execution  # noqa: F401
        from checkpoints.forks.replays import lifecycle  # noqa: F401
