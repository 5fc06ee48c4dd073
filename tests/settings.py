import atexit
import os
import shutil
import tempfile

for name in [name for name in os.environ if name.startswith("AGENTDEBUG_")]:
    del os.environ[name]
os.environ["AGENTDEBUG_HOME"] = tempfile.mkdtemp(prefix="agentdebug-test-")
os.environ["LANGSMITH_TRACING"] = "false"
atexit.register(shutil.rmtree, os.environ["AGENTDEBUG_HOME"], ignore_errors=True)

from agentdebug.settings import *  # noqa: E402, F403
