"""Imported once by the fork server, so that each child starts with Django ready."""

import os

import django

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "tests.settings")
django.setup()
