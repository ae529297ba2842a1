from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_redislock", "0003_database_backend"),
    ]

    operations = [
        migrations.CreateModel(
            name="EpochRow",
            fields=[
                ("id", models.CharField(max_length=100, primary_key=True, serialize=False)),
                ("server", models.TextField()),
                ("began", models.BigIntegerField()),
                ("previous", models.BigIntegerField()),
                ("opens", models.BigIntegerField()),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="WaiterRow",
            fields=[
                ("id", models.CharField(max_length=100, primary_key=True, serialize=False)),
                ("line", models.BigIntegerField()),
                ("since", models.BigIntegerField()),
                ("expires", models.BigIntegerField()),
                ("ticket", models.TextField()),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [models.Index(fields=["line", "since"], name="redislock_line")],
            },
        ),
    ]
