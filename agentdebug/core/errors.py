"""The errors that a person can act on. Pages, the API and the command line show their text as it is."""


class Problem(Exception):
    """The base class of errors whose message is written for the user. `status` is its HTTP status."""

    status = 400
    ending = "refused"  # the state of a proposal that it stops before anything was done


class BadInput(Problem):
    """Something that was typed or configured is wrong."""


class Denied(Problem):
    """The user is not allowed to do this."""

    status = 403


class NotFound(Problem):
    status = 404


class Conflict(Problem):
    """The request was valid, but what it is about has changed or is not ready."""

    status = 409


class Stale(Conflict):
    """The thread has moved since the proposal was made."""

    ending = "stale"


class Expired(Conflict):
    """The approval was not used in time."""

    ending = "expired"


class Unavailable(Problem):
    """A database or server that agentdebug depends on did not answer."""

    status = 503


class Rejected(Unavailable):
    """A database or server answered with a refusal, as for a missing privilege. Waiting is unlikely to help."""
