from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("repairs", "0010_lost_to_a_writer"),
    ]

    operations = [
        migrations.AlterField(
            model_name="batch",
            name="state",
            field=models.CharField(
                choices=[
                    ("preparing", "Preparing"),
                    ("proposed", "Proposed"),
                    ("approved", "Approved"),
                    ("running", "Running"),
                    ("paused", "Paused"),
                    ("finished", "Finished"),
                    ("stopped", "Stopped"),
                    ("cancelled", "Cancelled"),
                    ("rejected", "Rejected"),
                    ("refused", "Refused"),
                    ("stale", "Stale"),
                    ("expired", "Expired"),
                ],
                db_index=True,
                max_length=20,
            ),
        ),
        migrations.AlterField(
            model_name="fencechange",
            name="state",
            field=models.CharField(
                choices=[("queued", "Queued"), ("applied", "Applied"), ("refused", "Refused")],
                db_index=True,
                max_length=20,
            ),
        ),
        migrations.AlterField(
            model_name="hold",
            name="state",
            field=models.CharField(
                choices=[("active", "Active"), ("released", "Released")], db_index=True, max_length=20
            ),
        ),
        migrations.AlterField(
            model_name="prune",
            name="state",
            field=models.CharField(
                choices=[
                    ("planning", "Planning"),
                    ("proposed", "Proposed"),
                    ("approved", "Approved"),
                    ("deleting", "Deleting"),
                    ("finished", "Finished"),
                    ("stopped", "Stopped"),
                    ("cancelled", "Cancelled"),
                    ("rejected", "Rejected"),
                    ("refused", "Refused"),
                    ("stale", "Stale"),
                    ("expired", "Expired"),
                ],
                db_index=True,
                max_length=20,
            ),
        ),
        migrations.AlterField(
            model_name="quarantine",
            name="state",
            field=models.CharField(
                choices=[("active", "Active"), ("releasing", "Releasing"), ("released", "Released")],
                db_index=True,
                max_length=20,
            ),
        ),
        migrations.AlterField(
            model_name="repair",
            name="state",
            field=models.CharField(
                choices=[
                    ("rehearsing", "Rehearsing"),
                    ("proposed", "Proposed"),
                    ("approved", "Approved"),
                    ("applying", "Applying"),
                    ("applied", "Applied"),
                    ("superseded", "Superseded"),
                    ("rejected", "Rejected"),
                    ("refused", "Refused"),
                    ("stale", "Stale"),
                    ("expired", "Expired"),
                ],
                db_index=True,
                max_length=20,
            ),
        ),
        migrations.AlterField(
            model_name="resume",
            name="state",
            field=models.CharField(
                choices=[
                    ("checking", "Checking"),
                    ("proposed", "Proposed"),
                    ("approved", "Approved"),
                    ("running", "Running"),
                    ("cancelling", "Cancelling"),
                    ("finished", "Finished"),
                    ("interrupted", "Interrupted"),
                    ("failed", "Failed"),
                    ("held", "Held"),
                    ("cancelled", "Cancelled"),
                    ("rejected", "Rejected"),
                    ("refused", "Refused"),
                    ("stale", "Stale"),
                    ("expired", "Expired"),
                ],
                db_index=True,
                max_length=20,
            ),
        ),
    ]
