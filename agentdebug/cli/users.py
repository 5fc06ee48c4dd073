"""The commands that manage agentdebug's own database, its users and its audit log."""

import sys
from dataclasses import asdict

import click

from agentdebug.cli import options, output
from agentdebug.cli.startup import start
from agentdebug.core.errors import BadInput
from agentdebug.core.parsing import parse_labels

_ROLES = ["none", "viewer", "operator", "approver", "admin"]


@click.command(epilog=options.examples("migrate"))
def migrate() -> None:
    """Bring agentdebug's own database up to date. No source is touched."""
    start(migrate=True)
    output.say("The database is up to date.")


@click.group(epilog=options.examples("user add reviewer --role approver"))
def user() -> None:
    """Manage users, their grants and their API tokens."""


@user.command(epilog=options.examples("user add reviewer --role approver"))
@click.argument("name")
@click.option(
    "--role",
    required=True,
    type=click.Choice(_ROLES),
    help="Give the user this role on every source. With none, they see only what a grant gives them.",
)
@click.option(
    "--token", is_flag=True, help="Print an API token as the last line, instead of a link. The token works for 90 days."
)
def add(name: str, role: str, token: bool) -> None:
    """Add a user, and print a sign-in link for them.

    The link works once. After signing in, the user can set a password.
    """
    start()
    from agentdebug.access import accounts

    admin = accounts.shell_user()
    added = accounts.add_user(name, role, None, by=admin)
    output.say(f"Added {name} with the {role} role.")
    output.say(accounts.issue("token", added, by=admin) if token else accounts.sign_in_link(added, by=admin))


@user.command(epilog=options.examples("user link reviewer"))
@click.argument("name", required=False)
def link(name: str | None) -> None:
    """Print a sign-in link that works once.

    The link is for the user NAME. Without a name, it is for you.
    """
    start()
    from agentdebug.access import accounts

    admin = accounts.shell_user()
    output.say(accounts.sign_in_link(accounts.find_user(name) if name else admin, by=admin))


@user.command(epilog=options.examples("user token reviewer --for 30d"))
@click.argument("name")
@click.option(
    "--for",
    "lasts",
    default="",
    metavar="AGE",
    help="Let the token work for this long, such as 8h or 30d. The default is 90d.",
)
def token(name: str, lasts: str) -> None:
    """Print a new API token for a user."""
    start()
    from agentdebug.access import accounts

    output.say(accounts.issue("token", accounts.find_user(name), by=accounts.shell_user(), lasts=lasts))


@user.command(epilog=options.examples("user change reviewer --role viewer", "user change reviewer --lock"))
@click.argument("name")
@click.option("--role", type=click.Choice(_ROLES), help="Give the user this role on every source.")
@click.option(
    "--lock/--unlock",
    default=None,
    help="Lock the user out, or let them in again. A locked user cannot sign in or use a token.",
)
def change(name: str, role: str | None, lock: bool | None) -> None:
    """Change a user's role, or lock them out."""
    start()
    from agentdebug.access import accounts

    found = accounts.find_user(name)
    accounts.change_user(found, role=role, active=None if lock is None else not lock, by=accounts.shell_user())
    output.say(f"{name} has the {found.role} role{'' if found.is_active else ', and is locked out'}.")


@user.command(
    epilog=options.examples("user grant support-1 --role operator --source shop --metadata tenant=acme --for 4h")
)
@click.argument("name")
@click.option("--role", required=True, type=click.Choice(_ROLES[1:]), help="Grant this role.")
@click.option(
    "--source", default="", help="Limit the grant to the source of this name. By default, it holds on every source."
)
@click.option("--thread", help="Limit the grant to the thread with this id. This needs --source.")
@click.option(
    "--metadata",
    multiple=True,
    metavar="NAME=VALUE",
    help="Limit the grant to threads with this metadata. This needs --source. You can repeat this option.",
)
@click.option(
    "--permission",
    multiple=True,
    type=click.Choice(["reveal", "memory"]),
    help="Also let the user reveal secrets, or read long-term memory. You can repeat this option.",
)
@click.option(
    "--for",
    "lasts",
    default="",
    metavar="AGE",
    help="End the grant after this long, such as 4h."
    " By default, a grant on threads lasts 8h, and a grant on a whole source does not end.",
)
def grant(
    name: str, role: str, source: str, thread: str | None, metadata: list[str], permission: list[str], lasts: str
) -> None:
    """Give a user a further role, on a source or on some of its threads.

    The command prints the grant's number, which `agentdebug user revoke` takes.
    """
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


@user.command(epilog=options.examples("user revoke 12"))
@click.argument("grant_id", metavar="GRANT", type=int)
def revoke(grant_id: int) -> None:
    """Take a grant back.

    GRANT is the number that `agentdebug user grant` printed.
    """
    start()
    from agentdebug.access import accounts, grants

    grants.revoke(grant_id, by=accounts.shell_user())
    output.say(f"Grant {grant_id} is revoked.")


@click.group(epilog=options.examples("audit verify"))
def audit() -> None:
    """Verify or export the audit log."""


@audit.command(epilog=options.examples("audit verify"))
@click.option(
    "--anchor", metavar="SEQ:MAC", help="Also check that the log still holds this head, which an earlier check printed."
)
@options.as_json
def verify(anchor: str | None, as_json: bool) -> None:
    """Check that no entry of the audit log was altered or removed.

    The command exits with 1 if one was. Otherwise it prints the log's head. A log whose newest entries were cut off
    still verifies, so keep the head elsewhere and give it as --anchor next time.
    """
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


@audit.command(epilog=options.examples("audit export --since 7d > audit.jsonl"))
@click.option(
    "--since",
    default="",
    metavar="WHEN",
    help="Start at this age or time, such as 7d or 2026-03-01T14:00. A time without a zone is UTC.",
)
@click.option(
    "--until",
    default="",
    metavar="WHEN",
    help="End at this age or time, written as for --since. A date alone includes that whole day.",
)
def export(since: str, until: str) -> None:
    """Print the audit log as JSON lines, oldest first.

    Each line holds one entry with its MAC, which is the signature that chains it to the entry before.
    """
    start()
    from agentdebug.access import accounts
    from agentdebug.access import audit as log

    sys.stdout.writelines(log.export(log.Search(since=since, until=until), by=accounts.shell_user()))


COMMANDS = [migrate, user, audit]
