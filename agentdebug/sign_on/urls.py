from django.urls import path

from agentdebug.sign_on import views

urlpatterns = [
    path("sign-in/oidc", views.begin, name="sign-on"),
    path("sign-in/oidc/callback", views.finish, name="sign-on-callback"),
]
