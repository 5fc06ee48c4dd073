from django.apps import AppConfig


class RepairsConfig(AppConfig):
    name = "checkpoints.repairs"

    def ready(self) -> None:
        from checkpoints.repairs import batching, policy, quarantining  # noqa: F401  (they register their runs)
        from checkpoints.repairs.retention import pruning  # noqa: F401

        policy.check_config()
