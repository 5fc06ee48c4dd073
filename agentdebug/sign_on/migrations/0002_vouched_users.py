from typing import Any

from django.db import migrations
from django.db.models.functions import Coalesce, Now


def vouch_as_of_the_last_sign_in(apps: Any, _: Any) -> None:
    signed_on = apps.get_model("sign_on", "Identity").objects.values("user")
    apps.get_model("access", "User").objects.filter(pk__in=signed_on).update(vouched_at=Coalesce("last_login", Now()))


class Migration(migrations.Migration):
    dependencies = [("sign_on", "0001_initial"), ("access", "0005_expiring_tokens")]

    operations = [migrations.RunPython(vouch_as_of_the_last_sign_in, migrations.RunPython.noop)]
