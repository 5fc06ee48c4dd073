from django.urls import path

from checkpoints.repairs import views

urlpatterns = [
    path("repairs", views.intervention_list, name="repairs"),
    path("repairs/waiting", views.waiting_count, name="waiting-count"),
    path("repairs/new", views.new_repair, name="new-repair"),
    path("repairs/<int:repair_id>", views.repair_page, name="repair"),
    path("resumes/new", views.new_resume, name="new-resume"),
    path("resumes/<int:resume_id>", views.resume_page, name="resume"),
]
