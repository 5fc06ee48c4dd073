"""Works with the agent's own copy of the SDK: checks which ledger it opens, and runs a lookup or a compensation."""

import importlib
import os
import sys
from contextlib import closing
from typing import Any

from ..errors import Refusal
from ..protocol import received
from ..protocol.results import ReconcileResult
from ..wire import Wire

_OPERATIONS = "agentdebug_operations"


class LedgerCheck:
    """Stops an agent that opens another ledger, where it would send everything again. Make it before the import."""

    def __init__(self, job: received.Resume) -> None:
        self._checked, self._opened = job["ledger"], list[Any]()
        sys.path[:0] = job["paths"]
        try:
            storage = importlib.import_module("agentdebug.sdk.storage").Storage
        except ImportError:  # the agent does not use the SDK
            return
        held, init, connect = importlib.import_module("agentdebug.sdk").Held, storage.__init__, storage._connect

        def noted(ledger: Any, url: str) -> None:
            init(ledger, url)
            self._opened.append(ledger)

        def checked(ledger: Any) -> Any:
            if problem := self._problem(ledger):
                raise held(problem)
            return connect(ledger)

        self._connect = connect
        storage.__init__, storage._connect = noted, checked

    def before_the_first_step(self) -> None:
        """Refuses if none of the opened ledgers is the checked one. A project may have more, for its other agents."""
        problems = [self._problem(ledger) for ledger in self._opened]
        if problems and all(problems):
            raise Refusal(problems[0])

    def _problem(self, ledger: Any) -> str:
        checked = self._checked
        if ledger._postgres:
            where, is_same = "a PostgreSQL database", self._is_same_database(ledger)
        else:
            where, exists = ledger._path, os.path.exists(ledger._path)
            is_same = exists and (
                checked["own_table"] or bool(checked["file"] and os.path.samefile(where, checked["file"]))
            )
        if is_same:
            return ""
        return (
            f"The agent's ledger is {where}, which is not the one that was checked ({checked['name']}). Nothing was"
            " sent. Give Ledger() an absolute path, or name the agent's ledger with --ledger."
        )

    def _is_same_database(self, ledger: Any) -> bool:
        """Compares the database and its latest operation, since one database can hold a ledger in each schema."""
        if not self._checked["database"]:
            return bool(self._checked["own_table"])
        try:
            with closing(self._connect(ledger)) as connection:
                if connection.execute(self._checked["query"]).fetchone()[0] != self._checked["database"]:
                    return False
                if not (latest := self._checked["latest"]):
                    return True
                if connection.execute("SELECT to_regclass(%s)", [_OPERATIONS]).fetchone()[0] is None:
                    return False
                return bool(connection.execute(f"SELECT 1 FROM {_OPERATIONS} WHERE id = %s", [latest]).fetchone())
        except Exception as error:  # its message may quote the password
            raise Refusal(
                f"The agent's ledger cannot be reached ({type(error).__name__})."
                " Check its address in the source's production settings."
            ) from None


def guards() -> dict[str, Any]:
    """Returns the guards that the agent's own copy of the SDK has made so far, by their operation's name."""
    return getattr(sys.modules.get("agentdebug.sdk.guards"), "GUARDS", {})


def reconciled(guard: Any, job: received.Reconcile, wire: Wire) -> ReconcileResult:
    if not getattr(guard, job["ability"]):
        raise Refusal(
            f"In today's code, {job['tool']} has no {job['ability']}=. Add it to the operation's declaration."
        )
    if (operation := guard.operation(job["operation_id"])) is None:
        raise Refusal("The agent's own ledger has no such operation. Check the source's production settings.")
    if job["ability"] == "lookup":
        return {"found": guard.look_up(operation)}
    wire.send({"type": "starting"})
    guard.undo(operation)
    return {}
