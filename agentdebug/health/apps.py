from django.apps import AppConfig


class HealthConfig(AppConfig):
    name = "agentdebug.health"

    def ready(self) -> None:
        from agentdebug.health import surveys, webhook  # noqa: F401  (they register their duties)
