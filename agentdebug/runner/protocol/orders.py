"""Describes the orders that a worker gives a fork server, on a socket of their own.

An order is its length in eight digits, and then JSON. A reply is one line of JSON.
"""

from typing import TypedDict


class Order(TypedDict, total=False):
    """Has one of these keys, or else starts a runner on the two file descriptors that come with it."""

    end: int  # the pid of a runner to kill
    preload: list[str]  # modules to import; this order gets no reply


class OrderReply(TypedDict, total=False):
    """Has one of these keys."""

    pid: int  # of the runner that was started
    outdated: bool  # no runner was started, since the installed packages have changed
    status: int  # of the runner that was ended: its exit status, or minus the signal
