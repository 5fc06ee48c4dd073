from django.urls import path

from ledger import views

urlpatterns = [
    path("sources/<str:source>/ledger", views.operation_list, name="ledger"),
    path("sources/<str:source>/ledger/<path:operation_id>", views.operation_page, name="operation"),
    path("settlements/<str:id>", views.settlement_page, name="settlement"),
    path("compensations/<str:id>", views.compensation_page, name="compensation"),
]
