from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("threads", "0006_dropped_threads"),
    ]

    operations = [
        migrations.AlterField(
            model_name="indexedthread",
            name="status",
            field=models.CharField(
                choices=[
                    ("failed", "Failed"),
                    ("interrupted", "Interrupted"),
                    ("pending", "Pending"),
                    ("done", "Done"),
                    ("unreadable", "Unreadable"),
                ],
                max_length=12,
            ),
        ),
    ]
