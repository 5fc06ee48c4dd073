from django.urls import path

from agentdebug.health import views

urlpatterns = [
    path("healthz", views.healthz),
    path("health", views.health_page, name="health"),
    path("metrics", views.metrics, name="metrics"),
]
