from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_redislock", "0002_fence"),
    ]

    operations = [
        migrations.CreateModel(
            name="EventRow",
            fields=[
                ("id", models.CharField(max_length=100, primary_key=True, serialize=False)),
                ("event", models.TextField()),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="LockRow",
            fields=[
                ("id", models.CharField(max_length=100, primary_key=True, serialize=False)),
                ("name", models.TextField()),
                ("version", models.BigIntegerField()),
                ("tickets", models.TextField()),
                ("fence", models.BigIntegerField()),
                ("expires", models.BigIntegerField()),
                ("holder", models.CharField(max_length=100)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="TallyRow",
            fields=[
                ("id", models.CharField(max_length=100, primary_key=True, serialize=False)),
                ("hour", models.BigIntegerField()),
                ("lock_key", models.TextField()),
                ("waited", models.BigIntegerField()),
                ("turned_away", models.BigIntegerField()),
                ("total_wait", models.FloatField()),
                ("longest_wait", models.FloatField()),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
    ]
