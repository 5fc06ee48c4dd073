from django.urls import path

from checkpoints.repairs import batch_views, resume_views, safety_views, views
from checkpoints.repairs.retention import views as retention

urlpatterns = [
    path("repairs", views.intervention_list, name="repairs"),
    path("repairs/waiting", views.waiting_count, name="waiting-count"),
    path("repairs/new", views.new_repair, name="new-repair"),
    path("repairs/<int:repair_id>", views.repair_page, name="repair"),
    path("resumes/new", resume_views.new_resume, name="new-resume"),
    path("resumes/<int:resume_id>", resume_views.resume_page, name="resume"),
    path("batches/new", batch_views.new_batch, name="new-batch"),
    path("batches/<int:batch_id>", batch_views.batch_page, name="batch"),
    path("prunes/<int:prune_id>", retention.prune_page, name="prune"),
    path("sources/<str:source>/retention", retention.retention_page, name="retention"),
    path("sources/<str:source>/retention/thread", retention.keep_or_erase, name="keep"),
    path("sources/<str:source>/shapes", batch_views.shape_list, name="shapes"),
    path("sources/<str:source>/notices", safety_views.thread_notices, name="notices"),
    path("sources/<str:source>/quarantine", safety_views.quarantine_thread, name="quarantine"),
    path("sources/<str:source>/protection", safety_views.protection_page, name="protection"),
    path("sources/<str:source>/protection/summary", safety_views.protection_badge, name="protection-summary"),
    path("sources/<str:source>/report", safety_views.report_page, name="report"),
]
