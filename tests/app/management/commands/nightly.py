import sys

from django.core.management.base import BaseCommand, no_translations

from django_redislock import distributed_lock


@distributed_lock("nightly", on_busy="skip", min_hold=600)
class Command(BaseCommand):
    @no_translations  # as on Django's migrate: it hides the signature
    def handle(self, *args, **options):
        self.stdout.write("working")
        sys.stdin.read()
