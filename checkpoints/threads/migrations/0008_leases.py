from typing import Any

from django.db import migrations, models
from django.db.models.functions import Now


def make_due(apps: Any, _: Any) -> None:
    apps.get_model("threads", "SourceIndex").objects.update(due_at=Now())


class Migration(migrations.Migration):
    """The due time moves to the database's clock. It is not carried over, so every index is due at once."""

    dependencies = [("threads", "0007_choices")]

    operations = [
        migrations.RemoveField("sourceindex", "due_at"),
        migrations.AddField("sourceindex", "due_at", models.DateTimeField(null=True)),
        migrations.RunPython(make_due, migrations.RunPython.noop),
    ]
