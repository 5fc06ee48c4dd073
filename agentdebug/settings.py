"""Driven by the environment: see docs/configuration.md."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from agentdebug import home
from agentdebug.addresses import PostgresAddress, parse_address

PACKAGE = Path(__file__).parent
ASSETS = PACKAGE if (PACKAGE / "templates").is_dir() else PACKAGE.parent

DEBUG = os.environ.get("AGENTDEBUG_DEBUG") == "1"
DEMO = os.environ.get("AGENTDEBUG_DEMO") == "1"
SELF_APPROVE = False  # only `serve --self-approve` turns it on
SECRET_KEY = home.secret("AGENTDEBUG_SECRET_KEY", "secret.key")
AUDIT_KEY = home.secret("AGENTDEBUG_AUDIT_KEY", "audit.key")
BROKER_URL = os.environ.get("AGENTDEBUG_BROKER_URL") or "memory://localhost"
EMBEDDED_WORKER = BROKER_URL.startswith("memory:")

PUBLIC_URL = os.environ.get("AGENTDEBUG_URL", "").rstrip("/")
ALLOWED_HOSTS = ["127.0.0.1", "localhost", "[::1]", *filter(None, [urlsplit(PUBLIC_URL).hostname])]
CSRF_TRUSTED_ORIGINS = [PUBLIC_URL] if PUBLIC_URL else []
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = PUBLIC_URL.startswith("https:")
CSRF_FAILURE_VIEW = "agentdebug.pages.stale_form"
DATA_UPLOAD_MAX_MEMORY_SIZE = 32 * 2**20


def _database() -> dict[str, Any]:
    address = parse_address(os.environ.get("AGENTDEBUG_DATABASE_URL") or "agentdebug.sqlite3", home.created())
    if isinstance(address, PostgresAddress):
        options: dict[str, Any] = {"connect_timeout": 5, **dict(address.options)}
        if address.schema:
            options["options"] = f"{options.get('options', '')} -c search_path={address.schema}"
        name, password = options.pop("dbname", options.get("user", "")), options.pop("password", "")
        return {"ENGINE": "django.db.backends.postgresql", "NAME": name, "PASSWORD": password, "OPTIONS": options}
    # In WAL mode, a transaction that reads and then writes fails at once unless it begins IMMEDIATE.
    pragmas = "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL"
    options = {"transaction_mode": "IMMEDIATE", "timeout": 20, "init_command": pragmas}
    return {"ENGINE": "django.db.backends.sqlite3", "NAME": address.path, "OPTIONS": options}


DATABASES = {"default": {**_database(), "CONN_MAX_AGE": 300, "CONN_HEALTH_CHECKS": True}}
EMBEDDED_DATABASE = "sqlite" in DATABASES["default"]["ENGINE"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_htmx",
    "agentdebug.access",
    "agentdebug.approvals",
    "agentdebug.runs",
    "ledger",
    "checkpoints.threads",
    "checkpoints.forks",
    "checkpoints.repairs",
    "agentdebug.health",
    "agentdebug.sign_on",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django_htmx.middleware.HtmxMiddleware",
    "agentdebug.pages.PageMiddleware",
    "django.contrib.auth.middleware.LoginRequiredMiddleware",
]
ROOT_URLCONF = "agentdebug.urls"
WSGI_APPLICATION = "agentdebug.wsgi.application"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [ASSETS / "templates"],
        "OPTIONS": {
            "context_processors": ["django.template.context_processors.request", "agentdebug.pages.frame"],
            "builtins": ["agentdebug.filters"],
        },
    }
]

AUTH_USER_MODEL = "access.User"
AUTHENTICATION_BACKENDS = ["agentdebug.access.accounts.Backend"]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
LOGIN_URL, LOGIN_REDIRECT_URL, LOGOUT_REDIRECT_URL = "sign-in", "/", "sign-in"

STATIC_URL = "/static/"
STATICFILES_DIRS = [ASSETS / "static"]
WHITENOISE_USE_FINDERS = True

USE_I18N = False
USE_TZ = True
TIME_ZONE = "UTC"

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"masked": {"()": "agentdebug.access.masking.MaskingFormatter"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "masked"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {"django": {"handlers": [], "level": "ERROR"}, "waitress.queue": {"level": "ERROR"}},
}
