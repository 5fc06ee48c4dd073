"""What `agentdebug prune` tells its user after an erasure."""

import os

from tests.support.orders import Orders


def test_an_erasure_says_that_a_large_file_was_not_rewritten(installation, tmp_path):
    orders = Orders(tmp_path)
    first, second = (orders.start("checkout", cents=1) for _ in range(2))
    os.truncate(orders.url, 101 * 10**6)  # SQLite ignores what lies beyond its last page
    erase = "prune", orders.url, "--allow-writes", "--propose", "asked for", "--self-approve", "--thread"
    assert "Run VACUUM on it" in installation.run(*erase, first).stdout
    os.truncate(orders.url, 101 * 10**6)
    assert "Run VACUUM on it" in installation.json(*erase, second)["message"]
