"""The exceptions that an agent raises to the ledger, or gets from it."""


class Refused(Exception):
    """Tells the ledger that the provider definitely did nothing. Raise it from a guarded function.

    The operation then counts as failed, so a later call is sent again. After any other exception, its outcome is
    unknown. The ledger also raises `Refused` itself, when a person denies a call that needs `approval`.

        if response.status == "card_declined":
            raise Refused("The card was declined.")
    """


class Held(BaseException):
    """Raised when the ledger does not send a call, as when a person first has to say whether it repeats another.

    `Held` is no `Exception`, so that retry policies do not repeat the call, and tool error handling does not pass it to
    the model, which would try another way. Catch it by name. `operation_id` names the earlier operation that stands in
    the way, and is empty if there is none.

        try:
            graph.invoke(question, config)
        except Held as held:
            logger.warning("The thread waits for a person: %s", held)
    """

    def __init__(self, message: str, operation_id: str = "") -> None:
        super().__init__(message)
        self.operation_id = operation_id


class LedgerUnavailable(Held):
    """Raised when the ledger's database cannot be used.

    Either the call was not sent, or it was sent and its outcome was not recorded. In that case the ledger counts the
    outcome as unknown.
    """
