"""The URLconf that gunicorn and uvicorn serve in the checkout race."""

from asgiref.sync import sync_to_async
from django.db import transaction
from django.http import HttpResponse
from django.urls import path

from django_redislock import distributed_lock

from .models import Order

lock = distributed_lock("checkout:{account}", wait=60)
lock_without_commit = distributed_lock("checkout:{account}", wait=60, until_commit=False)


def checkout(request, account):
    if Order.objects.filter(account_id=account).exists():
        return HttpResponse(status=200)
    Order.objects.create(account_id=account)
    return HttpResponse(status=201)


@transaction.non_atomic_requests
@lock
async def async_checkout(request, account):
    return await sync_to_async(transaction.atomic(checkout))(request, account)


urlpatterns = [
    path("sync/<int:account>", lock(checkout)),
    path("async/<int:account>", async_checkout),
    path("early-release/<int:account>", lock_without_commit(checkout)),
]
