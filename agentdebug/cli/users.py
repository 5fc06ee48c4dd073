"""The database, users and the audit log."""

import sys
from dataclasses import asdict

import click

from agentdebug.cli import options, output
from agentdebug.cli.startup import start
from agentdebug.core.errors import BadInput
from agentdebug.core.parsing import parse_labels

_ROLES = ["none", "viewer", "operator", "approver", "admin"]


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
@click.option(
    "--role", required=True, type=click.Choice(_ROLES), help="On every source. With none, grants give access."
)
@click.option("--token", is_flag=True, help="Print an API token for 90 days, as the last line.")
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
@click.option("--for", "lasts", default="", metavar="AGE", help="How long it works. Default: 90d.")
def token(name: str, lasts: str) -> None:
    """Print a new API token for a user."""
    start()
    from agentdebug.access import accounts

    output.say(accounts.issue("token", accounts.find_user(name), by=accounts.shell_user(), lasts=lasts))


@user.command()
@click.argument("name")
@click.option("--role", type=click.Choice(_ROLES))
@click.option("--lock/--unlock", default=None, help="A locked user cannot sign in or use a token.")
def change(name: str, role: str | None, lock: bool | None) -> None:
    """Change a user's role, or lock them out."""
    start()
    from agentdebug.access import accounts

    found = accounts.find_user(name)
    accounts.change_user(found, role=role, active=None if lock is None else not lock, by=accounts.shell_user())
    output.say(f"{name} has the {found.role} role{'' if found.is_active else ', and is locked out'}.")


@user.command()
@click.argument("name")
@click.option("--role", required=True, type=click.Choice(_ROLES[1:]))
@click.option("--source", default="", help="Default: every source.")
@click.option("--thread", help="Only this thread.")
@click.option("--metadata", multiple=True, metavar="NAME=VALUE", help="Only threads with this metadata.")
@click.option("--permission", multiple=True, type=click.Choice(["reveal", "memory"]))
@click.option("--for", "lasts", default="", metavar="AGE", help="Default: 8h on some threads, no end on a source.")
def grant(
    name: str, role: str, source: str, thread: str | None, metadata: list[str], permission: list[str], lasts: str
) -> None:
    """Give a user a role on one source, one thread, or threads with given metadata."""
    labels = parse_labels(metadata, "--metadata")
    start()
    from agentdebug.access import accounts, grants

    person, admin = accounts.find_user(name), accounts.shell_user()
    made = grants.grant(
        person, role, source, thread_id=thread, metadata=labels, permissions=permission, lasts=lasts, by=admin
    )
    output.say(
        f"Grant {made.pk} is in force" + (f" until {made.expires_at:%Y-%m-%d %H:%M} UTC." if made.expires_at else ".")
    )


@user.command()
@click.argument("grant_id", metavar="GRANT", type=int)
def revoke(grant_id: int) -> None:
    """Take a grant back, by its number."""
    start()
    from agentdebug.access import accounts, grants

    grants.revoke(grant_id, by=accounts.shell_user())
    output.say(f"Grant {grant_id} is revoked.")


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


@audit.command()
@click.option("--since", default="", metavar="WHEN", help="An age such as 7d, or a time.")
@click.option("--until", default="", metavar="WHEN")
def export(since: str, until: str) -> None:
    """Write the log as JSON lines, oldest first, each with its MAC."""
    start()
    from agentdebug.access import accounts
    from agentdebug.access import audit as log

    sys.stdout.writelines(log.export(log.Search(since=since, until=until), by=accounts.shell_user()))


COMMANDS = [migrate, user, audit]
