from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from django_redislock import distributed_lock
from shop.models import Product


# The checkout takes the same lock, so a delivery and a sale never overwrite each other.
@distributed_lock("product:{product_id}")
class Command(BaseCommand):
    help = "Add a delivery to a product's stock."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("product_id", type=int)
        parser.add_argument("quantity", type=int)

    def handle(self, *args: Any, product_id: int, quantity: int, **options: Any) -> None:
        product = Product.objects.filter(pk=product_id).first()
        if product is None:
            raise CommandError(f"There is no product {product_id}.")
        product.stock += quantity
        product.save()
        self.stdout.write(f"{product}: {product.stock} in stock.")
