from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("access", "0005_expiring_tokens"),
    ]

    operations = [
        migrations.AlterField(
            model_name="credential",
            name="kind",
            field=models.CharField(choices=[("token", "Token"), ("link", "Link")], max_length=10),
        ),
        migrations.AlterField(
            model_name="grant",
            name="role",
            field=models.CharField(
                choices=[
                    ("none", "none"),
                    ("viewer", "viewer"),
                    ("operator", "operator"),
                    ("approver", "approver"),
                    ("admin", "admin"),
                ],
                max_length=20,
            ),
        ),
    ]
