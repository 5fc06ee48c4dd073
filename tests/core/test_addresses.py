from pathlib import Path

import pytest

from agentdebug.core.addresses import parse_address
from agentdebug.core.errors import BadInput

BASE = Path("/srv/agent")
SHOP = {"user": "ana", "password": "p@ss/w#rd", "host": "db.test", "port": "6543", "dbname": "shop"}
PLACE = "ana:p%40ss%2Fw%23rd@db.test:6543/shop"


@pytest.mark.parametrize(
    ("text", "more", "schema"),
    [
        (f"postgres://{PLACE}", {}, None),
        (f' "postgresql+psycopg://{PLACE}"\n', {}, None),
        ("postgresql://ana:p@ss/w#rd@db.test:6543/shop", {}, None),
        (f"postgresql+asyncpg://{PLACE}?ssl=true&statement_cache_size=0", {"sslmode": "require"}, None),
        (f"postgresql://{PLACE}?ssl=verify-full", {"sslmode": "verify-full"}, None),
        (f"postgresql://{PLACE}?options=-c%20search_path%3Dagents,public", {}, "agents"),
        (f"postgresql://{PLACE}?schema=agents&pgbouncer=true", {}, "agents"),
        ("host=db.test port=6543 dbname=shop user=ana password='p@ss/w#rd'", {}, None),
    ],
)
def test_postgres(text, more, schema):
    address = parse_address(text, BASE)
    assert (dict(address.options), address.schema) == ({**SHOP, **more}, schema)
    assert "w#rd" not in f"{address} {address!r}"


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("data/a.db", BASE / "data/a.db"),
        ("sqlite:///a.db", BASE / "a.db"),
        ("sqlite+aiosqlite:////data/my%20agent.db?mode=ro", Path("/data/my agent.db")),
        ("~/a.db", Path.home() / "a.db"),
    ],
)
def test_sqlite(text, path):
    assert parse_address(text, BASE).path == path.resolve()


@pytest.mark.parametrize(
    "text",
    ["mysql://a:s3cret@h/d", "postgres//a:s3cret@h/d", "postgres://a:s3cret@h/d?x=1", "host=h password='s3cret", ""],
)
def test_a_refusal_never_repeats_the_password(text):
    with pytest.raises(BadInput) as refusal:
        parse_address(text, BASE)
    assert "s3cret" not in str(refusal.value)
