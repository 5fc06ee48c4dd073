from django.urls import path

from checkpoints.memories import views

urlpatterns = [
    path("sources/<str:source>/memory", views.memories, name="memories"),
    path("sources/<str:source>/memory/item", views.memory_item, name="memory-item"),
]
