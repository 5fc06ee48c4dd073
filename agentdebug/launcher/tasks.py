from celery import shared_task

from agentdebug.launcher import forkservers, spares


@shared_task(name="agentdebug.warm_sandboxes")
def warm_sandboxes() -> None:
    spares.warm_sandboxes()


@shared_task(name="agentdebug.warm_production")
def warm_production() -> None:
    spares.warm_production()


@shared_task(name="agentdebug.close_idle_interpreters")
def close_idle_interpreters() -> None:
    forkservers.close_unused()
