from django.apps import AppConfig


class ProductionConfig(AppConfig):
    name = "checkpoints.production"
    label = "repairs"  # the name of its tables and templates

    def ready(self) -> None:
        from checkpoints.production.repairs import policy

        policy.check_config()
