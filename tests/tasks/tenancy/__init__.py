"""A project with django-tenants, whose tasks get their tenant from tenant-schemas-celery."""

from django.db import connection


def current_schema():
    return connection.schema_name
