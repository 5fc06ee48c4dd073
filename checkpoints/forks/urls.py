from django.urls import path

from checkpoints.forks import views

urlpatterns = [
    path("sources/sandbox/threads", views.fork_list, name="forks"),
    path("sources/sandbox/thread", views.fork_page, name="fork"),
    path("forks/new", views.new_fork, name="new-fork"),
]
