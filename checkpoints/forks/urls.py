from django.urls import path

from checkpoints.forks import new_fork, views
from checkpoints.forks.bisections import views as bisection_views
from checkpoints.forks.drafts import views as draft_views
from checkpoints.forks.replays import views as replay_views

urlpatterns = [
    path("sources/sandbox/threads", views.fork_list, name="forks"),
    path("sources/sandbox/thread", views.fork_page, name="fork"),
    path("forks/new", new_fork.new_fork_page, name="new-fork"),
    path("forks/compare", views.comparison_page, name="compare-fork"),
    path("forks/export", views.export_page, name="export-fork"),
    path("forks/pair", views.pair_page, name="pair-forks"),
    path("drafts", draft_views.draft_page, name="draft"),
    path("drafts/edit", draft_views.edit_page, name="edit"),
    path("bisections/new", bisection_views.new_bisection, name="new-bisection"),
    path("bisections/<int:bisection_id>", bisection_views.bisection_page, name="bisection"),
    path("replays", replay_views.replay_list, name="replays"),
    path("replays/<int:replay_id>", replay_views.replay_page, name="replay"),
]
