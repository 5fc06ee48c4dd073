from django.urls import path

from agentdebug.health import views

urlpatterns = [path("healthz", views.healthz)]
