from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("threads", "0003_errors"),
    ]

    operations = [
        migrations.AddIndex(
            model_name="indexedthread",
            index=models.Index(
                condition=models.Q(("status", "failed")), fields=["index", "node"], name="threads_failed_at"
            ),
        ),
    ]
