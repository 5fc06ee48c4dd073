import django.db.models.deletion
from django.db import migrations, models

import agentdebug.core.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("threads", "0003_errors"),
    ]

    operations = [
        migrations.CreateModel(
            name="Survey",
            fields=[
                (
                    "index",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        serialize=False,
                        to="threads.sourceindex",
                    ),
                ),
                ("due_at", models.FloatField(default=0)),
                ("open_since", agentdebug.core.fields.JsonText(default=dict)),
                ("bytes", models.BigIntegerField(null=True)),
                ("sized_at", models.FloatField(default=0)),
                ("scan_due_at", models.FloatField(default=0)),
                ("scanned_at", models.FloatField(null=True)),
                ("threads", agentdebug.core.fields.JsonText(default=list)),
                ("channels", agentdebug.core.fields.JsonText(default=list)),
                ("scan_error", agentdebug.core.fields.AnyText(default="")),
            ],
        ),
        migrations.CreateModel(
            name="Alert",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.CharField(max_length=32, unique=True)),
                ("event", models.CharField(max_length=30)),
                ("source", models.CharField(max_length=64)),
                ("text", agentdebug.core.fields.AnyText()),
                ("path", agentdebug.core.fields.AnyText()),
                ("state", models.CharField(default="waiting", max_length=10)),
                ("attempts", models.IntegerField(default=0)),
                ("due_at", models.FloatField(default=0)),
                ("error", agentdebug.core.fields.AnyText(default="")),
                ("created_at", models.FloatField()),
            ],
            options={
                "indexes": [models.Index(fields=["state", "due_at"], name="alerts_to_send")],
            },
        ),
        migrations.CreateModel(
            name="Failure",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("head_id", agentdebug.core.fields.AnyText(db_index=True)),
                ("node", agentdebug.core.fields.AnyText()),
                ("outcome", models.CharField(default="", max_length=20)),
                ("ended_at", models.FloatField(null=True)),
                (
                    "index",
                    models.ForeignKey(
                        db_index=False, on_delete=django.db.models.deletion.CASCADE, to="threads.sourceindex"
                    ),
                ),
                (
                    "thread",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="threads.indexedthread",
                    ),
                ),
            ],
            options={
                "indexes": [models.Index(fields=["index", "ended_at"], name="failures_by_end")],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("outcome", "")), fields=("thread",), name="one_open_failure"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Sample",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("at", models.BigIntegerField()),
                ("hourly", models.BooleanField()),
                ("statuses", agentdebug.core.fields.JsonText()),
                ("bytes", models.BigIntegerField(null=True)),
                (
                    "index",
                    models.ForeignKey(
                        db_index=False, on_delete=django.db.models.deletion.CASCADE, to="threads.sourceindex"
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("index", "at"), name="one_sample_a_period")],
            },
        ),
    ]
