"""Failures that a person can act on. Pages, the API and the CLI show their text as it is."""


class Problem(Exception):
    status = 400
    ending = "refused"  # the state of a proposal that it stops before anything was done


class BadInput(Problem):
    """What was typed or configured is wrong."""


class Denied(Problem):
    status = 403


class NotFound(Problem):
    status = 404


class Conflict(Problem):
    """The request was fine, but things have moved on or are not ready."""

    status = 409


class Stale(Conflict):
    """The thread has moved since the proposal was made."""

    ending = "stale"


class Expired(Conflict):
    """The approval was not used in time."""

    ending = "expired"


class Unavailable(Problem):
    """A database that we depend on did not answer."""

    status = 503


class Rejected(Unavailable):
    """It answered, and said no, as for want of a privilege. Waiting is unlikely to help."""
