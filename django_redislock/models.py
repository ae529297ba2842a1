from __future__ import annotations

from typing import Any

from django.db import models
from django.utils.translation import gettext_lazy as _

from .contract.info import LockInfo
from .utils.text import printable


class NoRows(models.Manager[Any]):
    """Keeps `dumpdata`, and whatever else reads every model, away from locks."""

    def get_queryset(self) -> models.QuerySet[Any]:
        return super().get_queryset().none()


class Lock(models.Model):
    """Gives the admin a page, permissions and a log. It has no table: a backend has the locks."""

    id: models.TextField[str, str] = models.TextField(primary_key=True)

    objects = NoRows()

    info: LockInfo  # set on the rows that the admin shows

    class Meta:
        managed = False
        base_manager_name = "objects"
        default_permissions = ("view",)
        permissions = [("release_lock", "Can release lock")]
        verbose_name = _("lock")
        verbose_name_plural = _("locks")

    def __str__(self) -> str:
        return printable(self.info.name if hasattr(self, "info") else str(self.pk))


class Fence(models.Model):
    """A lock with `fenced=True` that is held now, or a `min_hold` that Redis must not forget.

    Only `orm/fence/` reads and writes these.
    """

    id: models.CharField[str, str] = models.CharField(primary_key=True, max_length=64)
    name: models.TextField[str, str] = models.TextField()  # percent-encoded
    alias: models.TextField[str, str] = models.TextField()  # in REDISLOCK
    holder: models.CharField[str, str] = models.CharField(max_length=32)  # "" during a min_hold
    fence: models.BigIntegerField[int, int] = models.BigIntegerField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name


class DatabaseBackendRow(models.Model):
    """Only `backends/database/` reads and writes these. `sqlite.py` there repeats their columns."""

    id: models.CharField[str, str] = models.CharField(primary_key=True, max_length=100)

    objects = NoRows()

    class Meta:
        abstract = True
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return self.id


class LockRow(DatabaseBackendRow):
    name: models.TextField[str, str] = models.TextField()  # percent-encoded, with its prefix
    version: models.BigIntegerField[int, int] = models.BigIntegerField()
    tickets: models.TextField[str, str] = models.TextField()
    fence: models.BigIntegerField[int, int] = models.BigIntegerField()
    expires: models.BigIntegerField[int, int] = models.BigIntegerField()
    holder: models.CharField[str, str] = models.CharField(max_length=100)


class WaiterRow(DatabaseBackendRow):
    line: models.BigIntegerField[int, int] = models.BigIntegerField()  # part of its lock's id
    since: models.BigIntegerField[int, int] = models.BigIntegerField()
    expires: models.BigIntegerField[int, int] = models.BigIntegerField()
    ticket: models.TextField[str, str] = models.TextField()

    class Meta(DatabaseBackendRow.Meta):
        indexes = [models.Index(fields=["line", "since"], name="redislock_line")]


class EpochRow(DatabaseBackendRow):
    """There is one. It names the server that had the data when a process last looked."""

    server: models.TextField[str, str] = models.TextField()
    began: models.BigIntegerField[int, int] = models.BigIntegerField()
    previous: models.BigIntegerField[int, int] = models.BigIntegerField()
    opens: models.BigIntegerField[int, int] = models.BigIntegerField()


class EventRow(DatabaseBackendRow):
    event: models.TextField[str, str] = models.TextField()


class TallyRow(DatabaseBackendRow):
    hour: models.BigIntegerField[int, int] = models.BigIntegerField()
    lock_key: models.TextField[str, str] = models.TextField()
    waited: models.BigIntegerField[int, int] = models.BigIntegerField()
    turned_away: models.BigIntegerField[int, int] = models.BigIntegerField()
    total_wait: models.FloatField[float, float] = models.FloatField()
    longest_wait: models.FloatField[float, float] = models.FloatField()
