from celery import shared_task

from agentdebug.health import surveys, webhook


@shared_task(name="agentdebug.announce")
def announce() -> None:
    webhook.announce()


@shared_task(name="agentdebug.survey_sources")
def survey_sources() -> None:
    surveys.SURVEYS.visit_sources()


@shared_task(name="agentdebug.scan_sizes")
def scan_sizes() -> None:
    surveys.SCANS.visit_sources()
