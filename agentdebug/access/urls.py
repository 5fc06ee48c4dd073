from django.contrib.auth.views import LoginView, LogoutView
from django.urls import path

from agentdebug.access import audit_views, user_views, views
from agentdebug.access.models import NO_ROLE
from agentdebug.access.roles import public, requires

urlpatterns = [
    path("sign-in", public(LoginView.as_view(template_name="access/sign_in.html")), name="sign-in"),
    path("sign-in/<str:secret>", views.enter, name="enter"),
    path("sign-out", requires(NO_ROLE)(LogoutView.as_view()), name="sign-out"),
    path("account", views.account, name="account"),
    path("demo/switch", views.switch_demo_user, name="switch-user"),
    path("audit", audit_views.audit_log, name="audit"),
    path("audit/export", audit_views.audit_export, name="audit-export"),
    path("users", user_views.user_list, name="users"),
    path("user", user_views.user_page, name="user"),
]
