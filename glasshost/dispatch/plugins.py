"""Loading plugins, and asking them so that a broken one breaks nothing else."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any, NamedTuple, TypeVar, cast

import pluggy

from glasshost import hookspecs
from glasshost.core.candidate import Candidate
from glasshost.core.definition import OpDefinition
from glasshost.core.frame import Launcher
from glasshost.core.op import Op
from glasshost.core.plugin import Plugin, VendorPlugin
from glasshost.core.recipe import Recipe
from glasshost.core.runner import Runner
from glasshost.dispatch.settings import watch_variable
from glasshost.errors import OpError

MAX_REMEMBERED = 4096
# It is in the reason of each refusal that is due to an exception.
HOOK_FAILED = "hook failed"
_EXECUTE_ARGUMENTS = "recipe", "runner", "values", "stream"
_KERNELS_OF = "'s kernels of "


class Memo(dict[Hashable, Any]):
    """A dictionary that drops its older half when it is full. Reading it costs nothing extra."""

    def remember(self, key: Hashable, value: object) -> None:
        if len(self) >= MAX_REMEMBERED:
            for old in list(self)[: MAX_REMEMBERED // 2]:
                self.pop(old, None)
        self[key] = value


# The calls that have been dispatched before, newest first, by key and options.
CALLS = Memo()
# Why a candidate backed out when it came to run, by (problem, device, name, under test).
DECLINED = Memo()
# The traces of validation and dispatch, by all that they depend on but shapes and strides.
TRACES = Memo()
# What functions that are `remembered` have returned.
_ANSWERS = Memo()
F = TypeVar("F", bound=Callable[..., Any])


def remembered(function: F) -> F:
    """For one whose result depends only on its arguments, the plugins and their devices."""

    @wraps(function)
    def answer(*arguments: Hashable) -> Any:
        if (found := _ANSWERS.get(key := (function, *arguments))) is None:
            _ANSWERS.remember(key, found := function(*arguments))
        return found

    return cast(F, answer)


def forget_decisions() -> None:
    """Call this when something that dispatch reads has changed, such as the set of devices."""
    for memo in (CALLS, DECLINED, TRACES, _ANSWERS):
        memo.clear()


class SelfTests(NamedTuple):
    """They run ops themselves, so dispatch is given them. Each says what is wrong, or ""."""

    # (recipe, device), or None if the candidate takes no small self-test.
    small: Callable[..., str | None]
    # (op, recipe, runner, device)
    real_size: Callable[..., str]


class Registry(pluggy.PluginManager):
    """pluggy's manager, which here also checks versions and knows who owns each candidate."""

    self_tests: SelfTests

    def __init__(self) -> None:
        super().__init__("glasshost")
        self.add_hookspecs(hookspecs)
        self.definitions: dict[str, OpDefinition] = {}
        self.candidates: dict[str, Candidate[Any]] = {}
        # Why a plugin is not loaded, by its name.
        self.failures: dict[str, str] = {}
        self._owners: dict[str, object] = {}
        # What each plugin's hooks offered, by its identity.
        self._offers: dict[int, tuple[list[OpDefinition], list[Candidate[Any]]]] = {}
        self._portable: dict[tuple[object, object], list[Candidate[Any]]] = {}

    def register(self, plugin: object, name: str | None = None) -> str | None:
        version = getattr(plugin, "interface_version", None)
        if version != hookspecs.INTERFACE_VERSION:
            raise pluggy.PluginValidationError(
                plugin,
                f"its interface_version is {version}; "
                f"this glasshost has version {hookspecs.INTERFACE_VERSION}",
            )
        was_registered = self.is_registered(plugin)
        try:
            registered = super().register(plugin, name)
            self.check_pending()  # pluggy is silent about a misspelt hook until asked.
            self._adopt(plugin)
        except BaseException:
            if self.is_registered(plugin) and not was_registered:
                self.unregister(plugin)
            raise
        for variable in filter(None, (x.enabled_by for x in self.candidates.values())):
            watch_variable(variable)
        forget_decisions()
        return registered

    def unregister(self, plugin: object = None, name: str | None = None) -> Any:
        removed = super().unregister(plugin, name)
        self._offers.pop(id(removed), None)
        self._gather()
        forget_decisions()
        return removed

    def load_installed(self) -> None:
        resolve_name("glasshost.builtin:install")(self)
        # One at a time: pluggy's own loader stops at the first that fails.
        loaded = {}
        for entry in sorted(entry_points(group="glasshost"), key=lambda entry: entry.name):
            with self._noting_failure(f"plugin {entry.name}"):
                loaded[entry.name] = entry.load()
        # A plugin may have candidates for an op that a later one defines, so it gets a second try.
        for _ in range(2):
            for name, plugin in loaded.items():
                if not self.is_registered(plugin):
                    with self._noting_failure(f"plugin {name}"):
                        self.register(plugin, name)

    @contextmanager
    def _noting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self.failures[name] = f"failed to load: {describe(error)}"
        else:
            self.failures.pop(name, None)

    def ask_each(self, hook: str, failures: dict[str, str], **arguments: object) -> Iterator[Any]:
        """Each plugin's answer. One that raises gets a line in `failures` instead."""
        plain, is_wrapped = self._implementations(hook)
        for each in plain:
            try:
                if is_wrapped:
                    yield from self._only(hook, each.plugin)(**arguments)
                elif (answer := each.function(*map(arguments.get, each.argnames))) is not None:
                    yield answer
            except Exception as error:
                name = f"plugin {each.plugin_name}"
                failures[name] = f"its {hook} {HOOK_FAILED}: {describe(error)}"

    def is_stock(self, hook: str) -> bool:
        """Whether every implementation of the hook is `Plugin`'s own, and none wraps it."""
        implementations, method = getattr(self.hook, hook).get_hookimpls(), getattr(Plugin, hook)
        return all(getattr(x.function, "__func__", None) is method for x in implementations)

    def executor(self, recipe: Recipe, runner: Runner) -> Launcher:
        """The owner's `execute` for one recipe, or pluggy's loop if a wrapper must see it."""
        if self._only_runs(recipe.candidate):
            return runner.run
        if (own := self._own_execute(recipe.candidate)) and own.argnames == _EXECUTE_ARGUMENTS:
            return partial(own.function, recipe, runner)
        hook = self.hook.execute
        return lambda values, stream: hook(
            recipe=recipe, runner=runner, values=values, stream=stream
        )

    @remembered
    def _only_runs(self, candidate: str) -> bool:
        """Whether the hook would do nothing but call the runner."""
        own = self._own_execute(candidate)
        return bool(own and getattr(own.function, "__func__", None) is Plugin.execute)

    def _own_execute(self, candidate: str) -> pluggy.HookImpl | None:
        """That of the candidate's plugin, unless a wrapper must see it."""
        implementations, is_wrapped = self._implementations("execute")
        own = (x for x in implementations if x.plugin is self._owners[candidate])
        return None if is_wrapped else next(own, None)

    @remembered
    def _implementations(self, hook: str) -> tuple[list[pluggy.HookImpl], bool]:
        """Those that are not wrappers, and whether any other is."""
        every = getattr(self.hook, hook).get_hookimpls()
        return [x for x in every if not _is_wrapper(x)], any(map(_is_wrapper, every))

    def _only(self, hook: str, plugin: object) -> Callable[..., Any]:
        implementations = getattr(self.hook, hook).get_hookimpls()
        others = [
            x.plugin for x in implementations if x.plugin is not plugin and not _is_wrapper(x)
        ]
        return self.subset_hook_caller(hook, others)

    def _offered(self, hook: str, plugin: object) -> list[Any]:
        if not any(x.plugin is plugin for x in getattr(self.hook, hook).get_hookimpls()):
            return []
        return [x for listed in self._only(hook, plugin)() for x in listed]

    def _adopt(self, plugin: object) -> None:
        if isinstance(plugin, VendorPlugin):
            plugin.adopt(())
        definitions, candidates = self._offered("ops", plugin), self._offered("candidates", plugin)
        for x in definitions:
            if not isinstance(x, OpDefinition):
                raise TypeError(f"its ops hook gave {x!r}; expected an OpDefinition")
            # A recording knows an op by its class's name.
            for other in self.definitions.values():
                if x.name == other.name or x.op.__name__ == other.op.__name__:
                    raise ValueError(f"another plugin has an op named {x.op.__name__} or {x.name}")
        if taken := {x.name for x in candidates} & self.candidates.keys():
            raise ValueError(f"another plugin has a candidate named {', '.join(sorted(taken))}")
        known = self.definitions.keys() | {x.name for x in definitions}
        for x in candidates:
            if unknown := ", ".join(sorted(set(x.ops) - known)):
                raise ValueError(f"{x.name} computes {unknown}, for which there is no reference")
        self._offers[id(plugin)] = definitions, candidates
        self._gather()

    def _gather(self) -> None:
        """The ops and candidates of the plugins that are registered now."""
        self.definitions = {x.name: x for own, _ in self._offers.values() for x in own}
        self.failures = {x: why for x, why in self.failures.items() if _KERNELS_OF not in x}
        candidates: dict[str, Candidate[Any]] = {}
        owners: dict[str, object] = {}
        for plugin in self.get_plugins():
            offered = self._offers.get(id(plugin), ([], []))[1]
            if isinstance(plugin, VendorPlugin) and plugin.dialect and id(plugin) in self._offers:
                plugin.adopt(portable := self._portable_candidates(plugin.dialect))
                offered = [*portable, *offered]
            candidates |= {x.name: x for x in offered}
            owners |= dict.fromkeys((x.name for x in offered), plugin)
        self._owners, self.candidates = owners, dict(sorted(candidates.items()))
        _ANSWERS.clear()

    def _portable_candidates(self, dialect: Any) -> list[Candidate[Any]]:
        """An op whose kernels fail to load must not take a vendor's plugin with it."""
        found: list[Candidate[Any]] = []
        for definition in self.definitions.values():
            if (kernels := definition.kernels) and (kernels, dialect) not in self._portable:
                with self._noting_failure(f"{dialect.plugin}{_KERNELS_OF}{definition.name}"):
                    self._portable[kernels, dialect] = list(kernels(dialect))
            found += self._portable.get((kernels, dialect), [])
        return found


def _is_wrapper(implementation: pluggy.HookImpl) -> bool:
    return implementation.wrapper or implementation.hookwrapper


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


_registry: Registry | None = None
_is_loaded = False
_loading = threading.RLock()


def registry() -> Registry:
    """The process's plugins, loaded on first use. `register` and `unregister` are pluggy's."""
    global _registry, _is_loaded
    if _is_loaded and _registry:
        return _registry
    with _loading:
        if _registry is None:
            _registry = Registry()  # Set first: a plugin may ask for it while it loads.
            try:
                _registry.load_installed()
            except BaseException:  # Such as Ctrl-C. The next call starts again.
                _registry = None
                raise
            _is_loaded = True
        return _registry


def definition_of(op: Op) -> OpDefinition:
    definition = registry().definitions.get(getattr(op, "name", ""))
    if definition is None or not isinstance(op, definition.op):
        raise OpError(f"op: no plugin defines {type(op).__name__}, so it cannot be tested or run")
    return definition


def candidates() -> list[Candidate[Any]]:
    """Every registered candidate, in order of name. It starts no GPU runtime."""
    return sorted(registry().candidates.values(), key=lambda candidate: candidate.name)


def _after_fork() -> None:
    global _loading
    _loading = threading.RLock()
    forget_decisions()  # They hold the parent's device handles.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
