"""django-tenants on PostgreSQL, with a real worker."""

import subprocess
import sys

import pytest

from ..beat.programs import Site
from ..support.children import program_environment
from ..support.postgres import postgres

PROJECT = "tests.tasks.tenancy.project"


@pytest.mark.slow
def test_requests_in_one_transaction_each_run_in_their_tenant(
    server, start_redis, tmp_path, cleanup
):
    site, apps = Site(start_redis(), tmp_path, cleanup), ["django_tenants", "tests.tasks.tenancy"]
    database = {**cleanup.enter_context(postgres()), "ENGINE": "django_tenants.postgresql_backend"}
    site.settings.update(
        DATABASES={"default": database},
        DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
        INSTALLED_APPS=[*apps, "django.contrib.contenttypes", "django_redislock"],
        SHARED_APPS=apps,
        TENANT_APPS=["django.contrib.contenttypes"],
        TENANT_MODEL="tenancy.Client",
        TENANT_DOMAIN_MODEL="tenancy.Domain",
        ROOT_URLCONF=None,
        REDISLOCK={"default": {}, "tenants": {"NAMESPACE": "tests.tasks.tenancy.current_schema"}},
    )
    subprocess.run(
        [sys.executable, "-m", PROJECT], env=program_environment(**site.settings), check=True
    )
    assert site.broker.client.llen("celery") == 4
    site.start_worker("solo", project=PROJECT)
    assert sorted((run["schema"], run["lock"]) for run in site.await_events("ran", 4)) == [
        ("acme", "acme:report"),
        ("acme", "report"),
        ("zenith", "report"),
        ("zenith", "zenith:report"),
    ]
