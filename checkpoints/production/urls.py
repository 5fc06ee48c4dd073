from django.urls import path

from checkpoints.production import views
from checkpoints.production.batches import views as batches
from checkpoints.production.quarantine import views as quarantine
from checkpoints.production.repairs import views as repairs
from checkpoints.production.reports import views as reports
from checkpoints.production.resumes import views as resumes
from checkpoints.production.retention import views as retention

urlpatterns = [
    path("repairs", views.intervention_list, name="repairs"),
    path("repairs/waiting", views.waiting_count, name="waiting-count"),
    path("repairs/new", repairs.new_repair, name="new-repair"),
    path("repairs/<int:repair_id>", repairs.repair_page, name="repair"),
    path("resumes/new", resumes.new_resume, name="new-resume"),
    path("resumes/<int:resume_id>", resumes.resume_page, name="resume"),
    path("batches/new", batches.new_batch, name="new-batch"),
    path("batches/<int:batch_id>", batches.batch_page, name="batch"),
    path("prunes/<int:prune_id>", retention.prune_page, name="prune"),
    path("sources/<str:source>/retention", retention.retention_page, name="retention"),
    path("sources/<str:source>/retention/thread", retention.keep_or_erase, name="keep"),
    path("sources/<str:source>/shapes", batches.shape_list, name="shapes"),
    path("sources/<str:source>/notices", views.thread_notices, name="notices"),
    path("sources/<str:source>/quarantine", quarantine.quarantine_thread, name="quarantine"),
    path("sources/<str:source>/protection", quarantine.protection_page, name="protection"),
    path("sources/<str:source>/protection/summary", quarantine.protection_badge, name="protection-summary"),
    path("sources/<str:source>/report", reports.report_page, name="report"),
]
