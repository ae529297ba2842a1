"""Writes that the database itself refuses from a holder who has been overtaken."""

from __future__ import annotations

from typing import Any

from django.db import connections, transaction
from django.db.models import Q, QuerySet

from .exceptions import InvalidLock, LockLost
from .leases.lease import Lease, state_of
from .leases.scope import covering_scopes


def fenced_update(queryset: QuerySet[Any], field: str, /, **values: Any) -> int:
    """Update the rows, and store a lease's fence in `field`, a `BigIntegerField`.

    Returns the number of rows. If a later holder has written to any of them, it
    raises `LockLost` and changes none.

    The lease is that of the enclosing scope. Inside several locks, pass the one that
    guards these rows as `lease=`.
    """
    lease = _take_lease(queryset, values)
    if field in values:
        raise InvalidLock(f"fenced_update() writes the fence to {field!r}. Leave it out.")
    column = queryset.model._meta.get_field(field)
    if column.get_internal_type() not in ("BigIntegerField", "PositiveBigIntegerField"):
        raise InvalidLock(f"A fence has 16 digits, so {column} must be a BigIntegerField.")

    # The check below must read where the update wrote, not from a replica.
    database = queryset.select_for_update().db
    rows = queryset.using(database)
    overtaken = Q(**{f"{field}__gt": lease.fence})
    with transaction.atomic(using=database):
        _wait_for_other_writers(rows, field)
        count = rows.exclude(overtaken).update(**values, **{field: lease.fence})
        if rows.filter(overtaken).exists():
            raise LockLost(
                f"Lock {state_of(lease).title} was lost: a later holder has written to these rows.",
                name=lease.name,
            )
    return count


def _take_lease(queryset: QuerySet[Any], values: dict[str, Any]) -> Lease:
    # A model may have a field of that name too.
    is_field = any(field.name == "lease" for field in queryset.model._meta.concrete_fields)
    if isinstance(values.get("lease"), Lease) or not is_field:
        if isinstance(given := values.pop("lease", None), Lease):
            return given
        if given is not None:
            raise InvalidLock(f"lease must be a Lease, not {given!r}.")
    leases: dict[int, Lease] = {state.fence: scope.lease for scope, state in covering_scopes()}
    if not leases:
        raise InvalidLock(
            "fenced_update() works only inside a distributed_lock scope, or with lease=."
        )
    if len(leases) > 1:
        # The fence of another lock may be newer than that of a later holder of the right one.
        raise InvalidLock(
            "fenced_update() is inside several locks, and can't tell which guards these rows. "
            "Pass that one's lease as lease=."
        )
    return leases.popitem()[1]


def _wait_for_other_writers(rows: QuerySet[Any], field: str) -> None:
    """Lock the rows, so that the update sees the fence of a write that is still committing.

    With a join, Django moves the update's condition into a subquery, and PostgreSQL
    doesn't evaluate that again after waiting for a row.
    """
    features = connections[rows.db].features
    if features.has_select_for_update:
        same_rows = rows.model._base_manager.using(rows.db).filter(pk__in=rows.values("pk"))
        locking = same_rows.select_for_update(no_key=features.has_select_for_no_key_update)
        list(locking.order_by("pk").values_list(field))
