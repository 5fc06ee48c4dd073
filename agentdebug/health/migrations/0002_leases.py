from django.db import migrations, models
from django.db.models.functions import Now


class Migration(migrations.Migration):
    """Due times move to the database's clock. They are not carried over, so all that waited is due at once."""

    dependencies = [("health", "0001_initial")]

    operations = [
        migrations.RemoveIndex("alert", "alerts_to_send"),
        migrations.RemoveField("alert", "due_at"),
        migrations.AddField("alert", "due_at", models.DateTimeField(db_default=Now())),
        migrations.AddIndex("alert", models.Index(fields=["state", "due_at"], name="alerts_to_send")),
        migrations.RemoveField("survey", "due_at"),
        migrations.AddField("survey", "due_at", models.DateTimeField(null=True)),
        migrations.RemoveField("survey", "scan_due_at"),
        migrations.AddField("survey", "scan_due_at", models.DateTimeField(null=True)),
    ]
