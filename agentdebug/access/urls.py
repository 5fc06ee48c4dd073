from django.contrib.auth.views import LoginView, LogoutView
from django.urls import path

from agentdebug.access import views
from agentdebug.access.roles import requires

urlpatterns = [
    path("sign-in", LoginView.as_view(template_name="access/sign_in.html"), name="sign-in"),
    path("sign-in/<str:secret>", views.enter, name="enter"),
    path("sign-out", requires("viewer")(LogoutView.as_view()), name="sign-out"),
    path("account", views.account, name="account"),
    path("demo/switch", views.switch_demo_user, name="switch-user"),
    path("audit", views.audit_log, name="audit"),
]
