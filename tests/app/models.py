from django.db import models


class Account(models.Model):
    balance = models.IntegerField(default=0)
    fence = models.BigIntegerField(null=True)

    def __str__(self):
        return f"account {self.pk}"
