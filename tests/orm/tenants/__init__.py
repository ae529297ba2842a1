"""A project with django-tenants."""
