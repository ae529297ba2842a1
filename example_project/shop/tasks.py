import logging

from celery import shared_task

from django_redislock import distributed_lock
from shop.models import Product

logger = logging.getLogger(__name__)

LOW_STOCK = 3


# The scheduler sends each tick once. The lock keeps a slow run from overlapping the next.
@shared_task
@distributed_lock("report-low-stock", on_busy="skip")
def report_low_stock() -> None:
    for product in Product.objects.filter(stock__lt=LOW_STOCK):
        logger.warning("%s: only %d left.", product, product.stock)
