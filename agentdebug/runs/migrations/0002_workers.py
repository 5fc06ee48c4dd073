import django.db.models.functions.datetime
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("runs", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Worker",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("name", models.CharField(max_length=300)),
                ("queues", models.CharField(max_length=100)),
                ("running", models.IntegerField()),
                ("draining", models.BooleanField()),
                ("broker_up", models.BooleanField()),
                ("started_at", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
                ("seen_at", models.DateTimeField()),
            ],
        ),
        migrations.AddField(
            model_name="run",
            name="lapses",
            field=models.IntegerField(db_default=0),
        ),
    ]
