"""One function's traces, by the kinds of its arguments."""

import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakValueDictionary

from glasshost.ops.fuse.arguments import NUMBERS, Kinds, Parameters, kinds_of
from glasshost.ops.fuse.op import op_class
from glasshost.ops.fuse.take import Take, flattened
from glasshost.ops.fuse.tracing import trace

# For each function. The oldest goes first.
_MOST_TRACES, _MOST_SHAPES = 64, 256

# torch.compile can hand a string to code that it does not trace, but not an object.
BY_TOKEN: "WeakValueDictionary[str, Traces]" = WeakValueDictionary()
_SERIALS = itertools.count()


class Traces:
    def __init__(self, parameters: Parameters) -> None:
        self.parameters, self.token = parameters, str(next(_SERIALS))
        BY_TOKEN[self.token] = self
        # By the arguments' whole shapes: the first array's place, and a class for each type.
        self._by_shapes: dict[Hashable, tuple[int, dict[Any, Any]]] = {}
        # The class of its ops, as long as it has only one.
        self.only: Any = None
        self._classes: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def class_of(self, kinds: Kinds) -> Any:
        """The class of its ops for such arguments."""
        function, (names, _) = self.parameters.function, self.parameters.of(len(kinds.arguments))
        kind = self._remembered(
            self._classes, kinds, lambda: op_class(trace(function, names, *kinds)), _MOST_TRACES
        )
        self.only = kind if len(self._classes) == 1 and not self.parameters.is_variadic else None
        return kind

    def known_class(self, arguments: Sequence[Any]) -> Any:
        """None unless `class_for` has seen such arguments."""
        try:
            try:
                shapes = tuple([None if type(x) in NUMBERS else x.shape for x in arguments])
            except AttributeError:  # Looking for a `Take` first would slow all other calls.
                shapes, arguments = _shapes(arguments), flattened(arguments)
            first, classes = self._by_shapes[shapes]
            return classes[arguments[first].dtype]
        except (KeyError, AttributeError, TypeError, RuntimeError):  # The last: a nested tensor.
            return None

    def class_for(self, arguments: Sequence[Any]) -> Any:
        kinds = kinds_of(*self.parameters.of(len(arguments)), arguments)
        kind, are_numbers = self.class_of(kinds), [x.is_number for x in kinds.arguments]
        if are_numbers == [type(x) in NUMBERS for x in arguments]:
            first = are_numbers.index(False)
            try:
                shapes = _shapes(arguments)
                entry = self._remembered(self._by_shapes, shapes, lambda: (first, {}), _MOST_SHAPES)
                entry[1][flattened(arguments)[first].dtype] = kind
            except (AttributeError, TypeError):  # DLPack asks for neither attribute.
                pass
        return kind

    def _remembered(
        self, cache: dict[Hashable, Any], key: Hashable, make: Callable[[], Any], most: int
    ) -> Any:
        with self._lock:
            if key not in cache:
                cache[key] = make()
                if len(cache) > most:
                    del cache[next(iter(cache))]
            return cache[key]


def _shapes(arguments: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        (Take, x.array.shape) if isinstance(x, Take) else None if type(x) in NUMBERS else x.shape
        for x in arguments
    )
