from datetime import timedelta
from typing import Any

from django.db import migrations, models
from django.utils import timezone


def give_tokens_an_end(apps: Any, _: Any) -> None:
    endless = apps.get_model("access", "Credential").objects.filter(expires_at=None)
    endless.update(expires_at=timezone.now() + timedelta(days=90))


class Migration(migrations.Migration):
    dependencies = [("access", "0004_erased_entries")]

    operations = [
        migrations.AddField("user", "vouched_at", models.DateTimeField(null=True)),
        migrations.RunPython(give_tokens_an_end, migrations.RunPython.noop),
        migrations.AlterField("credential", "expires_at", models.DateTimeField()),
    ]
