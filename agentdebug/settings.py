"""Driven by the environment: see docs/configuration.md."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from agentdebug.core import environment, home
from agentdebug.core.addresses import PostgresAddress, parse_address

PACKAGE = Path(__file__).parent
ASSETS = PACKAGE if (PACKAGE / "templates").is_dir() else PACKAGE.parent

DEBUG = os.environ.get("AGENTDEBUG_DEBUG") == "1"
DEMO = os.environ.get("AGENTDEBUG_DEMO") == "1"
SELF_APPROVE = False  # only `serve --self-approve` turns it on
SECRET_KEY = home.secret("AGENTDEBUG_SECRET_KEY", "secret.key")
AUDIT_KEY = home.secret("AGENTDEBUG_AUDIT_KEY", "audit.key")
BROKER_URL = os.environ.get("AGENTDEBUG_BROKER_URL") or "memory://localhost"
EMBEDDED_WORKER = BROKER_URL.startswith("memory:")

PUBLIC_URL = environment.origin("AGENTDEBUG_URL")
ALLOWED_HOSTS = ["127.0.0.1", "localhost", "[::1]", *filter(None, [urlsplit(PUBLIC_URL).hostname])]
CSRF_TRUSTED_ORIGINS = [PUBLIC_URL] if PUBLIC_URL else []
TRUSTED_PROXIES = environment.networks("AGENTDEBUG_PROXIES", "127.0.0.0/8, ::1")
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = SECURE_SSL_REDIRECT = PUBLIC_URL.startswith("https:")
SECURE_SSL_HOST = urlsplit(PUBLIC_URL).netloc or None
SECURE_HSTS_SECONDS = environment.whole_number("AGENTDEBUG_HSTS_SECONDS", 365 * 86_400) if SECURE_SSL_REDIRECT else 0
SECURE_HSTS_INCLUDE_SUBDOMAINS = SECURE_HSTS_PRELOAD = True
CSRF_FAILURE_VIEW = "agentdebug.web.shortcuts.stale_form"
DATA_UPLOAD_MAX_MEMORY_SIZE = 32 * 2**20
# No form takes a file. Django would still write a large one to disk, even before it knows who sent it.
FILE_UPLOAD_HANDLERS = ["django.core.files.uploadhandler.MemoryFileUploadHandler"]


def _database() -> dict[str, Any]:
    address = parse_address(os.environ.get("AGENTDEBUG_DATABASE_URL") or "agentdebug.sqlite3", home.created())
    if isinstance(address, PostgresAddress):
        # Without the last two, a failover that drops packets leaves a connection waiting for a quarter of an hour.
        patience = {"connect_timeout": 5, "tcp_user_timeout": 10_000, "keepalives_idle": 10}
        options: dict[str, Any] = {**patience, **dict(address.options)}
        if address.schema:
            options["options"] = f"{options.get('options', '')} -c search_path={address.schema}"
        name, password = options.pop("dbname", options.get("user", "")), options.pop("password", "")
        return {"ENGINE": "agentdebug.core.postgresql", "NAME": name, "PASSWORD": password, "OPTIONS": options}
    # In WAL mode, a transaction that reads and then writes fails at once unless it begins IMMEDIATE.
    pragmas = "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA secure_delete=ON"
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
    "django.forms",
    "django_htmx",
    "axes",
    "agentdebug.access",
    "agentdebug.approvals",
    "agentdebug.runs",
    "ledger",
    "checkpoints.threads",
    "checkpoints.forks",
    "checkpoints.production",
    "agentdebug.health",
    "agentdebug.sign_on",
]
MIDDLEWARE = [
    "agentdebug.web.proxies.ProxyMiddleware",
    "agentdebug.web.logs.RequestLogMiddleware",
    "django.middleware.security.SecurityMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django_htmx.middleware.HtmxMiddleware",
    "agentdebug.web.middleware.PageMiddleware",
    "agentdebug.health.outages.OutageMiddleware",
    "django.contrib.auth.middleware.LoginRequiredMiddleware",
    "axes.middleware.AxesMiddleware",
]
ROOT_URLCONF = "agentdebug.urls"
WSGI_APPLICATION = "agentdebug.wsgi.application"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [ASSETS / "templates"],
        "APP_DIRS": True,  # for the widgets of django.forms
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "agentdebug.access.context_processors.frame",
                "agentdebug.sign_on.views.offer",
                "checkpoints.production.lists.frame",
            ],
            "builtins": ["agentdebug.web.filters"],
        },
    }
]
FORM_RENDERER = "agentdebug.web.forms.Renderer"

# What a lower layer needs from a higher one, which it may not import.
CELERY_APP = "agentdebug.celery.app"
THREAD_DIRECTORY = "checkpoints.threads.directory.Directory"
RECORDED_OPERATIONS = "checkpoints.threads.directory.recorded_operations"
SOURCE_LAYOUT = "checkpoints.threads.directory.layout_of"
SANDBOX_CLASS = "checkpoints.forks.sandbox.Sandbox"
FORK_PLACE = "checkpoints.forks.sandbox.place_of"
THREAD_HAS_DRAFT = "checkpoints.forks.drafts.lifecycle.exists"
THREAD_HAS_NOTICES = "checkpoints.production.notices.there_are_any"
CONTEXT_SECRETS = "checkpoints.production.resumes.contexts.secrets_given"

AUTH_USER_MODEL = "access.User"
AUTHENTICATION_BACKENDS = ["agentdebug.sign_on.passwords.Backend"]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
    {"NAME": "agentdebug.sign_on.passwords.OnlyLocalUsers"},
]
LOGIN_URL, LOGIN_REDIRECT_URL, LOGOUT_REDIRECT_URL = "sign-in", "/", "sign-in"

# By name and address together: by name alone, a stranger could lock out whoever is on call.
AXES_LOCKOUT_PARAMETERS = [["username", "ip_address"]]
AXES_FAILURE_LIMIT = 5
AXES_COOLOFF_TIME = timedelta(minutes=15)
AXES_RESET_ON_SUCCESS = True
AXES_RESET_COOL_OFF_ON_FAILURE_DURING_LOCKOUT = False
AXES_DISABLE_ACCESS_LOG = True  # sign-ins are in the audit log
AXES_USERNAME_FORM_FIELD = "username"
AXES_USERNAME_CALLABLE = "agentdebug.sign_on.passwords.throttled_name"
AXES_CLIENT_IP_CALLABLE = "agentdebug.sign_on.passwords.throttled_address"
AXES_LOCKOUT_CALLABLE = "agentdebug.sign_on.passwords.locked_out"

STATIC_URL = "/static/"
STATICFILES_DIRS = [ASSETS / "static"]
WHITENOISE_USE_FINDERS = True

USE_I18N = False
USE_TZ = True
TIME_ZONE = "UTC"

_LOG_FORMAT = environment.choice("AGENTDEBUG_LOG_FORMAT", ("text", "json"), "text" if EMBEDDED_WORKER else "json")
_LOG_LEVEL = environment.choice("AGENTDEBUG_LOG_LEVEL", ("debug", "info", "warning", "error"), "warning").upper()
LOGGING_CONFIG = "agentdebug.web.logs.configure"
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "text": {"()": "agentdebug.web.logs.TextFormatter"},
        "json": {"()": "agentdebug.web.logs.JsonFormatter"},
    },
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": _LOG_FORMAT}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        **{ours: {"level": _LOG_LEVEL} for ours in ("agentdebug", "checkpoints", "ledger")},
        **{noisy: {"level": "ERROR"} for noisy in ("waitress.queue", "axes")},
        "django": {"handlers": [], "level": "ERROR"},
    },
}
