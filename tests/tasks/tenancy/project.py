"""The Celery app. As a program, it makes two tenants and asks for their reports."""

import django
from django.db import connection, transaction

django.setup()

from django_tenants.utils import tenant_context  # noqa: E402
from tenant_schemas_celery.app import CeleryApp  # noqa: E402

from django_redislock import current_lease  # noqa: E402
from django_redislock.tasks import enqueue_once, unique  # noqa: E402
from tests.support.board import report  # noqa: E402
from tests.tasks.tenancy.models import Client  # noqa: E402

app = CeleryApp("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")


@app.task(name="report")
@transaction.atomic
@unique("report", using="tenants")
def make_report():
    note_where()


@app.task(name="shared report")
@unique("report")
def make_shared_report():
    note_where()


def note_where():
    with connection.cursor() as cursor:
        cursor.execute("SELECT current_schema()")
        report("ran", schema=cursor.fetchone()[0], lock=current_lease().name)


def make_tenants():
    with connection.schema_editor() as editor:
        editor.create_model(Client)
        for name in ("acme", "zenith"):
            editor.execute(f"CREATE SCHEMA {name}")
            Client.objects.create(schema_name=name)


def ask_for_reports():
    with transaction.atomic():
        for tenant in list(Client.objects.all()) * 2:
            with tenant_context(tenant):
                enqueue_once(make_report)
                enqueue_once(make_shared_report)
    assert connection.schema_name == "public"


if __name__ == "__main__":
    make_tenants()
    ask_for_reports()
