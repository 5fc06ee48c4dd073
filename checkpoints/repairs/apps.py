from django.apps import AppConfig


class RepairsConfig(AppConfig):
    name = "checkpoints.repairs"

    def ready(self) -> None:
        from checkpoints.repairs import batching, notices, policy, quarantining  # noqa: F401  (they register their runs)
        from checkpoints.repairs.retention import pruning  # noqa: F401
        from checkpoints.threads.debugger import page

        page.notice_finders.append(notices.there_are_any)
        policy.check_config()
