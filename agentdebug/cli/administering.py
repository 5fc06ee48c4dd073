"""The database, users and the audit log."""

import sys
from dataclasses import asdict

import click

from agentdebug.cli import options, output
from agentdebug.cli.startup import start
from agentdebug.errors import BadInput


@click.command()
def migrate() -> None:
    """Bring agentdebug's own database up to date. No source is touched."""
    start(migrate=True)
    output.say("The database is up to date.")


@click.group()
def user() -> None:
    """Manage users."""


@user.command()
@click.argument("name")
@click.option("--role", required=True, type=click.Choice(["viewer", "operator", "approver", "admin"]))
@click.option("--token", is_flag=True, help="Print an API token, as the last line.")
def add(name: str, role: str, token: bool) -> None:
    """Add a user. They sign in with the printed link, and can then set a password."""
    start()
    from agentdebug.access import accounts

    admin = accounts.shell_user()
    added = accounts.add_user(name, role, None, by=admin)
    output.say(f"Added {name} with the {role} role.")
    output.say(accounts.issue("token", added, by=admin) if token else accounts.sign_in_link(added, by=admin))


@user.command()
@click.argument("name", required=False)
def link(name: str | None) -> None:
    """Print a sign-in link that works once. Without a name, it is your own."""
    start()
    from agentdebug.access import accounts

    admin = accounts.shell_user()
    output.say(accounts.sign_in_link(accounts.find_user(name) if name else admin, by=admin))


@user.command()
@click.argument("name")
def token(name: str) -> None:
    """Print a new API token for a user."""
    start()
    from agentdebug.access import accounts

    output.say(accounts.issue("token", accounts.find_user(name), by=accounts.shell_user()))


@click.group()
def audit() -> None:
    """Work with the audit log."""


@audit.command()
@click.option("--anchor", metavar="SEQ:MAC", help="A head that an earlier check printed. It exposes a cut tail.")
@options.as_json
def verify(anchor: str | None, as_json: bool) -> None:
    """Check that no entry was altered or removed. Exits with 1 if one was."""
    if anchor is not None and ":" not in anchor:
        raise BadInput("--anchor takes the head that an earlier check printed, written SEQ:MAC.")
    start()
    from agentdebug.access.audit import verify as verify_chain

    result = verify_chain(anchor)
    if as_json:
        output.document(asdict(result))
    else:
        output.say(result.problem or f"All {result.entries:,} entries are intact. Head: {result.head}")
    sys.exit(1 if result.problem else 0)


COMMANDS = [migrate, user, audit]
