from django.urls import path

from ledger import views

urlpatterns = [
    path("sources/<str:source>/ledger", views.operation_list, name="ledger"),
    path("sources/<str:source>/ledger/<path:operation_id>", views.operation_page, name="operation"),
]
