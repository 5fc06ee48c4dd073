"""The processes of a pool work by their parent's config."""

from agentdebug import config
from agentdebug.masking import mask_text
from agentdebug.runs import pool


def test_a_config_file_that_is_edited_meanwhile_does_not_unmask(tmp_path, use_config):
    (file := tmp_path / "agentdebug.toml").write_text('[masking]\npatterns = ["quill[a-z]+"]')
    use_config(file)
    config.config()
    file.write_text("")
    assert list(pool.mapped(mask_text, ["a quillfeather", "a pen"], 2)) == ["a [masked]", "a pen"]
