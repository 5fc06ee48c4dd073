from typing import Any

from django.db import migrations


def create_head(apps: Any, _: Any) -> None:
    apps.get_model("access", "AuditHead").objects.create(pk=1)


class Migration(migrations.Migration):
    dependencies = [("access", "0001_initial")]
    operations = [migrations.RunPython(create_head)]
