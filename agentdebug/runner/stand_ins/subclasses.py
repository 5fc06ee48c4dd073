"""Wraps a method in every subclass of a LangChain class, where each provider writes its own."""

import functools
from collections.abc import Callable, Collection
from typing import Any

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


def wrap_in_subclasses(base: Any, names: Collection[str], wrapper: Wrapper) -> None:
    """Wraps these methods in the subclasses that exist, and in those that are defined later."""

    def wrap(kind: Any) -> None:
        for name in names:
            if callable(method := vars(kind).get(name)) and not getattr(method, "__isabstractmethod__", False):
                setattr(kind, name, functools.wraps(method)(wrapper(method)))

    def init_subclass(kind: Any, /, **options: Any) -> None:
        super(base, kind).__init_subclass__(**options)
        wrap(kind)

    known = [base]
    for kind in known:
        known += [subclass for subclass in type.__subclasses__(kind) if subclass not in known]
        wrap(kind)
    base.__init_subclass__ = classmethod(init_subclass)
