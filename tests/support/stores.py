import shutil
from pathlib import Path

from agentdebug.config import SourceConfig
from checkpoints.sources.stores import Store

FIXTURES = Path(__file__).parent.parent / "fixtures"


def store_at(url, **options):
    return Store(SourceConfig(url=str(url), literal=True, **options))


def copy_of(folder, tmp_path):
    """Fixture stores are opened as copies, so that no journal appears beside them."""
    return Path(shutil.copy(folder / "store.sqlite", tmp_path / f"{folder.name}.sqlite"))
