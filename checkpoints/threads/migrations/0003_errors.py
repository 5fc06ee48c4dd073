from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("threads", "0002_text"),
    ]

    operations = [
        migrations.AddField(
            model_name="indexedthread",
            name="undecodable",
            field=models.BooleanField(null=True),
        ),
        migrations.AddField(
            model_name="sourceindex",
            name="ledger_errors",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="sourceindex",
            name="read_errors",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddIndex(
            model_name="indexedthread",
            index=models.Index(condition=models.Q(("undecodable", True)), fields=["index"], name="threads_undecodable"),
        ),
    ]
