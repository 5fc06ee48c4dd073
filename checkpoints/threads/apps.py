from django.apps import AppConfig


class ThreadsConfig(AppConfig):
    name = "checkpoints.threads"

    def ready(self) -> None:
        from agentdebug.access.places import use_directory
        from checkpoints.threads.directory import Directory
        from checkpoints.threads.index import upkeep  # noqa: F401  (registers its task and its duty)
        from checkpoints.threads.suppliers import supplier
        from ledger import supplied

        supplied.find_suppliers_with(supplier)
        use_directory(Directory())
