"""Models that only name locks. Their app is not installed, so they have no tables."""

from django.db import models


class Base(models.Model):
    class Meta:
        abstract = True
        app_label = "naming"

    def __str__(self):
        return "the same for all"


class Place(Base):
    pass


class Shop(Place):
    class Meta:
        app_label = "naming"


class Bakery(Shop):
    class Meta:
        app_label = "naming"


class Kiosk(Place):
    licence = models.IntegerField(primary_key=True)
    place = models.OneToOneField(Place, models.CASCADE, parent_link=True)

    class Meta:
        app_label = "naming"


class Tag(Base):
    text = models.CharField(primary_key=True, max_length=50)


class Parcel(Base):
    id = models.UUIDField(primary_key=True)
    number = models.IntegerField()
    code = models.SlugField()
    place = models.ForeignKey(Place, models.CASCADE)


class Shelf(Base):
    pk = models.CompositePrimaryKey("aisle", "code")
    aisle = models.IntegerField()
    code = models.CharField(max_length=5)
