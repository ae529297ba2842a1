from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_redislock", "0002_fence")]

    operations = [
        migrations.CreateModel(
            name="LockRow",
            fields=[
                ("id", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("name", models.TextField()),
                ("version", models.BigIntegerField()),
                ("tickets", models.TextField()),
                ("fence", models.BigIntegerField()),
                ("expires", models.BigIntegerField()),
                ("holder", models.CharField(max_length=100)),
            ],
            options={"default_permissions": (), "base_manager_name": "objects"},
        ),
    ]
