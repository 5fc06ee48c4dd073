from typing import Any

from django.db import migrations, models

from agentdebug.access.models import name_key


def give_keys(apps: Any, _: Any) -> None:
    """Of users whose names differ only in case, the first gets the key. The others go on working without one."""
    users, taken = apps.get_model("access", "User").objects, set()
    for pk, name in list(users.order_by("pk").values_list("pk", "name")):
        if (key := name_key(name)) not in taken:
            taken.add(key)
            users.filter(pk=pk).update(name_key=key)


class Migration(migrations.Migration):
    dependencies = [("access", "0006_choices")]
    operations = [
        migrations.AddField("user", "name_key", models.CharField(max_length=32, null=True, unique=True)),
        migrations.RunPython(give_keys, migrations.RunPython.noop),
    ]
