"""Failures that a person can act on. Pages, the API and the CLI show their text as it is."""


class Problem(Exception):
    status = 400


class BadInput(Problem):
    """What was typed or configured is wrong."""


class Denied(Problem):
    status = 403


class NotFound(Problem):
    status = 404


class Conflict(Problem):
    """The request was fine, but things have moved on or are not ready."""

    status = 409


class Unavailable(Problem):
    """A database that we depend on did not answer."""

    status = 503


class Rejected(Unavailable):
    """It answered, and said no, as for want of a privilege. Waiting is unlikely to help."""
