"""Reading environment variables quickly. Dispatch reads ten, and most of them are not set."""

import os
from functools import cache

# A miss in `os.environ` costs a microsecond, and one in the dictionary behind it a twentieth.
encoded_value = os.environ._data.get  # type: ignore[attr-defined]
encoded_name = cache(os.environ.encodekey)


def variable(name: str) -> str | None:
    """As `os.environ.get`."""
    value = encoded_value(encoded_name(name))
    return None if value is None else os.environ.decodevalue(value)
