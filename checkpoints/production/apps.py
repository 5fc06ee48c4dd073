from django.apps import AppConfig


class ProductionConfig(AppConfig):
    name = "checkpoints.production"
    label = "repairs"  # the name of its tables and templates

    def ready(self) -> None:
        from checkpoints.production import notices
        from checkpoints.production.batches import lifecycle  # noqa: F401
        from checkpoints.production.quarantine import lifecycle as quarantines  # noqa: F401  (they register their runs)
        from checkpoints.production.repairs import policy
        from checkpoints.production.retention import lifecycle as prunes  # noqa: F401
        from checkpoints.threads.debugger import page

        page.notice_finders.append(notices.there_are_any)
        policy.check_config()
