class Refused(Exception):
    """Raise this when the provider definitely did nothing. The operation is failed and may be tried again."""


class Held(BaseException):
    """Nothing was sent, because a person has to decide first.

    It is no `Exception`, so that retry policies do not repeat the call and tool error handling does not
    pass it to the model, which would try another way.
    """

    def __init__(self, message: str, operation_id: str = "") -> None:
        super().__init__(message)
        self.operation_id = operation_id


class LedgerUnavailable(Held):
    """The ledger did not answer, so the call was not sent, or its outcome was not recorded."""
