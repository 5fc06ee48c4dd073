from django.urls import include, path

from agentdebug import api, guide, mcp

handler404 = "agentdebug.web.shortcuts.not_found"

urlpatterns = [
    path("", include("agentdebug.health.urls")),
    path("api/v1/", api.urls()),
    path("mcp", mcp.server, name="mcp"),
    path("demo/guide", guide.stories, name="guide"),
    path("", include("agentdebug.sign_on.urls")),
    path("", include("agentdebug.access.urls")),
    path("", include("checkpoints.memories.urls")),
    path("", include("checkpoints.objects.urls")),
    path("", include("checkpoints.production.urls")),
    path("", include("checkpoints.forks.urls")),  # before threads: it serves the source `sandbox`
    path("", include("checkpoints.threads.urls")),
    path("", include("ledger.urls")),
]
