"""Takes a thread out of the ledger. A keyed operation keeps just what stops it from being sent again."""

import json

from agentdebug.config import SourceConfig
from agentdebug.core.databases import Session
from agentdebug.sdk import results, tables
from ledger import operations

_NAMING_THREADS = (tables.OPERATIONS, tables.ATTEMPTS, tables.HOLDS, tables.FENCES)


def knows(source: SourceConfig, thread_id: str) -> bool:
    with operations.opened(source) as session:
        return session is not None and any(
            session.rows(f"SELECT 1 FROM {session.table(table)} WHERE thread_id = ? LIMIT 1", [thread_id])
            for table in _NAMING_THREADS
        )


def operation_ids(source: SourceConfig, thread_id: str) -> list[str]:
    """Returns the ids of the operations that the thread started or tried again."""
    with operations.opened(source, write=True) as session:  # a replica may lag
        return [operation.id for operation in _touched(session, thread_id)] if session else []


def _touched(session: Session, thread_id: str) -> list[tables.Operation]:
    tried = f"SELECT operation_id FROM {session.table(tables.ATTEMPTS)} WHERE thread_id = ?"
    return tables.operations(session, f"WHERE thread_id = ? OR id IN ({tried})", [thread_id] * 2)


def erase(source: SourceConfig, thread_id: str) -> None:
    with operations.opened(source, write=True) as session:
        if session is None:
            return
        for operation in _touched(session, thread_id):
            _erase_operation(session, operation, thread_id)
        for table in (tables.ATTEMPTS, tables.HOLDS):
            session.rows(f"DELETE FROM {session.table(table)} WHERE thread_id = ?", [thread_id])
        fences = session.table(tables.FENCES)
        session.rows(f"DELETE FROM {fences} WHERE thread_id = ? AND quarantine IS NULL", [thread_id])


def _erase_operation(session: Session, operation: tables.Operation, thread_id: str) -> None:
    """Takes the thread out of an operation. Threads can share a keyed one, whose text is its last sender's."""
    attempts = tables.attempts(session, operation.id)
    last = attempts[-1] if attempts else operation
    rows, bindings = session.table(tables.OPERATIONS), session.table(tables.BINDINGS)
    if last.thread_id != thread_id:
        place = [last.thread_id, last.checkpoint_id, last.node, operation.id, thread_id]
        session.rows(
            f"UPDATE {rows} SET thread_id = ?, checkpoint_id = ?, node = ? WHERE id = ? AND thread_id = ?", place
        )
    elif operation.business_key is not None and operation.state != "failed":
        session.rows(
            f"UPDATE {rows} SET arguments = '{{}}', result = ?, typed_result = ?, error = NULL, settled_by = NULL,"
            " evidence = NULL, thread_id = NULL, checkpoint_id = NULL, node = NULL, abilities = '' WHERE id = ?",
            [json.dumps("[erased]"), results.ERASED, operation.id],
        )
    else:
        for table, column in (
            (bindings, "operation_id"),
            (session.table(tables.ATTEMPTS), "operation_id"),
            (rows, "id"),
        ):
            session.rows(f"DELETE FROM {table} WHERE {column} = ?", [operation.id])
