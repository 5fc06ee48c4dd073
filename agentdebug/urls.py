from django.urls import include, path

from agentdebug import api, guide
from agentdebug.health.views import healthz

handler404 = "agentdebug.pages.not_found"

urlpatterns = [
    path("healthz", healthz),
    path("api/v1/", api.urls()),
    path("demo/guide", guide.stories, name="guide"),
    path("", include("agentdebug.access.urls")),
    path("", include("checkpoints.repairs.urls")),
    path("", include("checkpoints.forks.urls")),  # before threads: it serves the source `sandbox`
    path("", include("checkpoints.threads.urls")),
    path("", include("ledger.urls")),
]
