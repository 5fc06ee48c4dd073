"""The commands that keep running: the dashboard, the demo and the worker."""

import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import threading
import webbrowser
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click

from agentdebug import config
from agentdebug.cli import demo_copy, options, output, shutdown
from agentdebug.cli.demo_copy import DEMO_PROJECT
from agentdebug.cli.startup import start
from agentdebug.config import ProductionConfig, SandboxConfig, SourceConfig
from agentdebug.config.why import WhyConfig
from agentdebug.core import home
from agentdebug.core.errors import BadInput, Problem
from checkpoints.sources.stores import Store

_port = click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=home.DEFAULT_PORT,
    show_default=True,
    help="Listen on this port. With 0, a free port is chosen.",
)
_no_browser = click.option(
    "--no-browser", is_flag=True, help="Print the sign-in link, and do not open it in a browser."
)


@click.command(epilog=options.examples("demo", "demo --reset --port 0", "demo --project refund-agent"))
@_port
@_no_browser
@click.option("--reset", is_flag=True, help="Discard the demo's threads, and start again with fresh ones.")
@click.option(
    "--project",
    type=click.Path(path_type=Path, resolve_path=True),
    metavar="DIR",
    help="Run the agent from a copy in this folder, which you may edit. A new or empty folder gets the copy first.",
)
def demo(port: int, no_browser: bool, reset: bool, project: Path | None) -> None:
    """Open the dashboard on a sample agent. It needs no database, key or network."""
    listener = _listen("127.0.0.1", port)
    if project:
        demo_copy.ensure(project)
    if "AGENTDEBUG_HOME" not in os.environ:  # the demo's users and forks stay out of real data
        os.environ["AGENTDEBUG_HOME"] = str(home.directory() / "demo")
    os.environ["AGENTDEBUG_DEMO"] = "1"
    data = home.created() / "shop"
    if reset:
        shutil.rmtree(data, ignore_errors=True)
    seeding = None if (data / "seeded").exists() else _seed(data)
    start(migrate=True)
    if seeding and seeding.wait():
        raise BadInput("The demo's agent failed to run. Its error is above.")
    (data / "seeded").touch()
    shop = SourceConfig(
        name="shop",
        url=str(data / "shop.sqlite"),
        project=str(project or DEMO_PROJECT),
        python=sys.executable,
        allow_writes=True,
        invariants=["./refunds.py:refund_fits_order"],
        why=WhyConfig(good="rating=5"),
        literal=True,
        sandbox=SandboxConfig(env={"DEMO_DATA": "{scratch}"}, allow_weak=True),
        production=ProductionConfig(env={"DEMO_DATA": str(data)}),
    )
    from agentdebug.access.accounts import demo_user

    _serve(listener, {"shop": shop}, demo_user("operator"), no_browser, shutdown.DRAIN_SECONDS)


def _seed(data: Path) -> "subprocess.Popen[bytes]":
    click.echo("Running the demo's agent for 37 customers…", err=True)
    shutil.rmtree(data, ignore_errors=True)
    data.mkdir()
    quiet = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
    return subprocess.Popen(
        [sys.executable, "-P", DEMO_PROJECT / "seed.py"], env={**os.environ, **quiet, "DEMO_DATA": str(data)}
    )


@click.command(
    epilog=options.examples(
        "serve threads.sqlite",
        "serve threads.sqlite --project ../agent --allow-writes --self-approve",
        "serve --no-link --processes 3",
    )
)
@click.argument("source", required=False)
@options.schema
@options.project
@options.ledger
@options.memory_url
@click.option("--allow-writes", is_flag=True, help="Let approved repairs, resumes, settlements and deletions write.")
@click.option(
    "--self-approve", is_flag=True, help="Let one person approve their own proposals. The audit log records that."
)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="Listen on this address. An address that other machines can reach needs AGENTDEBUG_URL.",
)
@_port
@_no_browser
@click.option("--no-link", is_flag=True, help="Print no sign-in link. Use this where the output goes to a log.")
@click.option(
    "--processes",
    type=click.IntRange(1, 64),
    default=1,
    show_default=True,
    help="Answer requests in this many processes. More than one process needs AGENTDEBUG_BROKER_URL.",
)
@shutdown.drain_option
def serve(
    source: str | None,
    self_approve: bool,
    host: str,
    port: int,
    no_browser: bool,
    no_link: bool,
    drain_seconds: int,
    processes: int = 1,
    **given: Any,
) -> None:
    """Open the dashboard on a file, a folder or a URL.

    Without SOURCE, the dashboard shows every source in agentdebug.toml.
    """
    sources = _sources(source, given) if processes == 1 else _sources_checked_apart(source, given)
    if host not in ("127.0.0.1", "localhost") and not os.environ.get("AGENTDEBUG_URL"):
        raise BadInput("To listen beyond this machine, set AGENTDEBUG_URL to the address that people will open.")
    listener = _listen(host, port)
    start()
    from django.conf import settings

    from agentdebug.access.accounts import shell_user

    if self_approve and not (settings.EMBEDDED_DATABASE and host in ("127.0.0.1", "localhost")):
        raise BadInput("--self-approve is for one person, on the embedded database and on this machine alone.")
    if processes > 1 and (self_approve or settings.EMBEDDED_WORKER):
        raise BadInput("--processes is for a team: it needs AGENTDEBUG_BROKER_URL, and cannot go with --self-approve.")
    settings.SELF_APPROVE = self_approve
    _serve(listener, sources, None if no_link else shell_user(), no_browser, drain_seconds, processes)


def _sources_checked_apart(named: str | None, given: dict[str, Any]) -> dict[str, SourceConfig]:
    """Checks the sources in a child, so that the web processes inherit none of its connections or client threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_sources, named, given).result()


def _sources(named: str | None, given: dict[str, Any]) -> dict[str, SourceConfig]:
    if named is not None:
        chosen = options.chosen_source(named, **given)
        Store(chosen).check()
        if chosen.ledger:
            Store(chosen).check_ledger()
        return {chosen.name: chosen}
    if not config.config().sources:
        raise BadInput("Name a source: a file, a folder or a URL. Or list some in agentdebug.toml.")
    if len(config.config().sources) > 1 and any(given.values()):
        raise BadInput("These options are about one source. Name it, or set them in agentdebug.toml.")
    sources = {}
    for name, entry in config.config().sources.items():
        sources[name] = entry
        try:
            sources[name] = options.with_options(entry, **given)
            Store(sources[name]).check()
        except Problem as problem:  # one that is down must not keep the others from being served
            if any(given.values()) and isinstance(problem, BadInput):
                raise
            click.echo(output.plain(f"Source {name}: {problem}"), err=True)
    return sources


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port))
    except OSError as error:
        reason = (
            "is already in use" if error.errno in (48, 98) else f"cannot be opened: {os.strerror(error.errno or 0)}"
        )
        raise BadInput(f"Port {port} {reason}. Choose another with --port.") from None


def _serve(
    listener: socket.socket,
    sources: dict[str, SourceConfig],
    user: Any,
    no_browser: bool,
    drain_seconds: int,
    processes: int = 1,
) -> None:
    from django.conf import settings

    config.use_sources(sources)
    if not settings.EMBEDDED_WORKER:
        config.publish({name: entry for name, entry in sources.items() if entry != config.config().sources.get(name)})
    home.write_private("port", str(listener.getsockname()[1]).encode())
    announce = partial(_invite, user, no_browser) if user else partial(output.say, "agentdebug is ready.")
    if processes == 1:
        from agentdebug.cli.web import one_process

        one_process.serve(listener, drain_seconds, announce)
    from agentdebug.cli.web import several_processes

    several_processes.serve(listener, processes, drain_seconds, announce)


def _invite(user: Any, no_browser: bool) -> None:
    from agentdebug.access import accounts

    admin = accounts.shell_user()
    output.say("agentdebug is ready. Sign in with this link, which works once:")
    output.say(accounts.sign_in_link(user, by=admin))
    if not no_browser and (sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}):
        threading.Thread(target=webbrowser.open, args=[accounts.sign_in_link(user, by=admin)], daemon=True).start()


@click.command(epilog=options.examples("worker", "worker --queues index,sandbox --concurrency 4"))
@click.option(
    "--queues",
    default="index,sandbox,production",
    show_default=True,
    help="Take work from these queues. Separate their names with commas.",
)
@click.option(
    "--concurrency",
    type=click.IntRange(1, 256),
    default=8,
    show_default=True,
    help="Perform at most this many runs of each queue at a time.",
)
@shutdown.drain_option
def worker(queues: str, concurrency: int, drain_seconds: int) -> None:
    """Start a worker, which does the background work. AGENTDEBUG_BROKER_URL must name a Redis server."""
    chosen = tuple(dict.fromkeys(name.strip() for name in queues.split(",")))
    if not os.environ.get("AGENTDEBUG_BROKER_URL"):
        raise BadInput("A separate worker needs AGENTDEBUG_BROKER_URL. Without it, `agentdebug serve` runs its own.")
    start()
    from agentdebug.core import gc_tuning, priority
    from agentdebug.runs.models import QUEUES
    from agentdebug.runs.worker import WorkerProcess

    if strangers := set(chosen) - set(QUEUES):
        raise BadInput(f"There is no queue {min(strangers)!r}. The queues are: {', '.join(QUEUES)}.")
    if "production" not in chosen:
        priority.step_back()
    gc_tuning.tune()
    stop, working = shutdown.Stop(), WorkerProcess(chosen, concurrency)
    working.start()
    output.say(f"The worker is ready for: {', '.join(chosen)}.")
    stop.wait(drain_seconds, working.drain)


COMMANDS = [demo, serve, worker]
