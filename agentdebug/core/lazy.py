"""A `cached_property` that takes no lock, as the standard one does until Python 3.12.

That lock is shared by all instances. So while one request reads a large state, any other would wait to read its own.
"""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property
else:

    class cached_property:
        def __init__(self, function):
            self._function, self.__doc__ = function, function.__doc__

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            value = vars(instance)[self._function.__name__] = self._function(instance)
            return value
