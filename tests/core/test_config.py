import pytest

from agentdebug import config
from agentdebug.core.errors import BadInput
from agentdebug.launcher.projects import load_project

TOML = '[sources.shop]\nurl = "${SHOP}"\nwrite_url = "${WRITE}"\nproject = "."\n'


@pytest.fixture
def written(tmp_path, use_config):
    def write(text, **options):
        (tmp_path / "agentdebug.toml").write_text(text, **options)
        use_config(tmp_path / "agentdebug.toml")

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_read_the_same_however_they_were_saved(encoding, newline, written, tmp_path, monkeypatch):
    written(TOML, encoding=encoding, newline=newline)
    (tmp_path / "langgraph.json").write_text('{\n"graphs": {"é": "./a.py:graph"}\n}', encoding, newline=newline)
    monkeypatch.setenv("SHOP", "shop.db")
    assert config.source("shop").address().path == tmp_path / "shop.db"
    assert load_project(config.source("shop")).graphs == {"é": "./a.py:graph"}
    with pytest.raises(BadInput, match="needs the environment variable WRITE"):
        config.source("shop").address(write=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TOML + "alow_writes = true", r"unknown key 'alow_writes' in \[sources.shop\]. Did you mean 'allow_writes'"),
        (TOML + "[sources.shop.sandbox]\nenvs = {}", r"'envs' in \[sources.shop.sandbox\]"),
        ("[source.shop]", "Did you mean 'sources'"),
        (TOML + 'allow_writes = "yes"', "Expected `bool`.*allow_writes"),
        ("[sources.shop]", "missing required field `url`"),
        ("[sources.shop]\nurl = shop.db", "not valid TOML.*line 2"),
        ('[sources.sandbox]\nurl = "a"', "cannot name a source"),
        ('[masking]\npatterns = ["("]', "not a regular expression"),
    ],
)
def test_a_mistake_is_named(text, message, written):
    written(text)
    with pytest.raises(BadInput, match=message):
        config.config()
