"""Asks a project's interpreter where it imports from."""

import json
import os
import subprocess
from pathlib import Path

from agentdebug.core.errors import Unavailable

_SECONDS = 60
# An editable install is a folder on the path, or a finder that maps each package to its place.
_ASK = """
import json, os, sys
maps = [getattr(module, "MAPPING", {}) for name, module in sys.modules.items() if name.startswith("__editable__")]
places = [place for each in maps for place in each.values()]
for finder in sys.meta_path:
    places += [file.replace(os.sep + "__init__.py", "") for file in getattr(finder, "_redirections", {}).values()]
print()
print(json.dumps(sys.path + [os.path.dirname(place) for place in places]))
"""


def import_folders(python: Path) -> list[Path]:
    """Returns the folders on the interpreter's path, and those that hold its editable installs."""
    env = {name: os.environ[name] for name in ("HOME", "PATH", "LD_LIBRARY_PATH") if name in os.environ}
    try:
        done = subprocess.run([python, "-B", "-c", _ASK], cwd="/", env=env, capture_output=True, timeout=_SECONDS)
        found = json.loads(done.stdout.splitlines()[-1])
    except (OSError, ValueError, IndexError, subprocess.SubprocessError):
        raise Unavailable(f"{python} did not say where it imports from. Check that it runs.") from None
    return list(dict.fromkeys(Path(folder).resolve() for folder in found if folder))
