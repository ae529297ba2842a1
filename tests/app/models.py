from django.db import models


class Account(models.Model):
    balance = models.IntegerField(default=0)
    fence = models.BigIntegerField(null=True)

    def __str__(self):
        return f"account {self.pk}"


class ProxyAccount(Account):
    class Meta:
        proxy = True


class Order(models.Model):
    """Nothing in the database stops two orders for one account. Only the lock does."""

    account = models.ForeignKey(Account, on_delete=models.CASCADE)

    def __str__(self):
        return f"order {self.pk}"
