from django.urls import path

from checkpoints.threads import views
from checkpoints.threads.debugger import reveal_views
from checkpoints.threads.usage import views as usage_views
from checkpoints.threads.why import views as why_views

urlpatterns = [
    path("", views.inbox_page, name="inbox"),
    path("groups/<int:group_id>/mute", views.mute_group, name="mute"),
    path("sources/<str:source>/threads", views.thread_list, name="threads"),
    path("sources/<str:source>/thread", views.thread_page, name="thread"),
    path("sources/<str:source>/reveal", reveal_views.reveal_page, name="reveal"),
    path("sources/<str:source>/side-by-side", why_views.side_by_side_page, name="side-by-side"),
    path("sources/<str:source>/mark", views.mark_thread, name="mark"),
    path("sources/<str:source>/usage", usage_views.source_page, name="usage"),
    path("sources/<str:source>/thread/usage", usage_views.thread_page, name="thread-usage"),
]
