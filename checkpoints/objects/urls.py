from django.urls import path

from checkpoints.objects import views

urlpatterns = [
    path("sources/<str:source>/object", views.object_page, name="object"),
    path("sources/<str:source>/object/download", views.download_object, name="download-object"),
]
