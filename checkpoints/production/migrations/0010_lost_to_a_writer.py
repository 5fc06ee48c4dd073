from typing import Any

from django.db import migrations, models

# Until here, only these words told it from a repair that a later one had undone.
SAID = "Another writer carried on from an older checkpoint, so the thread no longer holds this repair."


def mark_them(apps: Any, _: Any) -> None:
    apps.get_model("repairs", "Repair").objects.filter(state="superseded", message=SAID).update(lost_to_a_writer=True)


class Migration(migrations.Migration):
    dependencies = [("repairs", "0009_member_context")]

    operations = [
        migrations.AddField("repair", "lost_to_a_writer", models.BooleanField(default=False)),
        migrations.RunPython(mark_them, migrations.RunPython.noop),
    ]
