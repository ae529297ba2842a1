from django.apps import AppConfig
from django.core import checks
from django.utils.translation import gettext_lazy as _

from .checks import check_deployment, check_settings
from .orm.atomic import wrap_again_once_all_apps_are_ready


class RedisLockConfig(AppConfig):
    name = "django_redislock"
    verbose_name = _("Distributed locks")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        checks.register(check_settings, "redislock")
        checks.register(check_deployment, "redislock", deploy=True)
        wrap_again_once_all_apps_are_ready()
