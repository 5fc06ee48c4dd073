"""Checks for the optional drivers, which are installed as extras of the package."""

from importlib.util import find_spec

from agentdebug.core.errors import BadInput

_DRIVERS = {"mongodb": "pymongo", "s3": "botocore", "temporal": "temporalio"}


def require_extra(extra: str, purpose: str) -> None:
    """Raises `BadInput` with the command to install an extra, if its driver is missing.

    Call it before importing the driver. The command names the installed extras too, which uv would otherwise remove.
    """
    if find_spec(_DRIVERS[extra]) is None:
        wanted = ",".join(name for name, driver in _DRIVERS.items() if name == extra or find_spec(driver))
        raise BadInput(f"{purpose} needs {_DRIVERS[extra]}. In agentdebug's folder, run: uv tool install '.[{wanted}]'")
