"""Every way to compute a problem, and which of them wins."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from glasshost.core.device import Device
from glasshost.core.problem import Problem
from glasshost.core.recipe import Recipe
from glasshost.dispatch import registry
from glasshost.dispatch.resolve import by_priority, resolve
from glasshost.dispatch.selector import Selector

# How much faster it must be than a simpler one: a vendor's code than ours, and any other.
_VENDOR_MARGIN, _MARGIN = 0.05, 0.02
# Scattered timings widen the margin up to this. Beyond it they would protect the slow.
_WIDEST_MARGIN = 0.10
# A kernel this short costs the host more than the device, and the same code varies by a fifth
# with its place in the turn.
_SHORT_SECONDS, _SHORT_MARGIN = 10e-6, 0.30


class TuningConfig(NamedTuple):
    selector: str
    recipe: Recipe

    @property
    def is_vendor_code(self) -> bool:
        return registry().candidates[self.recipe.candidate].is_vendor_code


class Timing(NamedTuple):
    seconds: float
    # The median's uncertainty, as a share of it.
    noise: float


def tuning_configs(problem: Problem, device: Device, names: Collection[str]) -> list[TuningConfig]:
    """The simplest first: our code before a vendor's, defaults before settings, then priority."""
    found: dict[object, TuningConfig] = {}

    def enter(name: str, *settings: str) -> Recipe | None:
        selector = f"{name}:{','.join(filter(None, settings))}".rstrip(":")
        if recipe := resolve(problem, device.target, device, Selector.parse(selector)).recipe:
            found.setdefault(configuration(recipe), TuningConfig(selector, recipe))
        return recipe

    for name in _in_order(problem, device, names):
        defaults = {x: enter(name, x) for x in ("", *registry().candidates[name].variants)}
        for variant, recipe in defaults.items():
            for knob, values in recipe.alternatives.items() if recipe else ():
                for value in () if f",{knob}=" in f",{variant}" else values:
                    enter(name, variant, f"{knob}={value}")
    return sorted(found.values(), key=lambda x: (x.is_vendor_code, ":" in x.selector))


def configuration(recipe: Recipe) -> object:
    """Equal for recipes of one problem that do the same."""
    return recipe.candidate, str(dict(recipe.details)), str(dict(recipe.knobs))


def winner_among(
    entered: Sequence[TuningConfig], timings: Mapping[str, Timing]
) -> TuningConfig | None:
    """The simplest that no other beats by its margin."""
    timed: list[TuningConfig] = []
    for x in (x for x in entered if x.selector in timings):
        # One that is neither simpler nor faster than another is out.
        if not timed or timings[x.selector].seconds < timings[timed[-1].selector].seconds:
            timed.append(x)

    def beats(challenger: TuningConfig, holder: TuningConfig) -> bool:
        ours, theirs = timings[challenger.selector], timings[holder.selector]
        least = _VENDOR_MARGIN if challenger.is_vendor_code > holder.is_vendor_code else _MARGIN
        margin = min(max(least, ours.noise + theirs.noise), _WIDEST_MARGIN)
        if theirs.seconds < _SHORT_SECONDS:
            margin = _SHORT_MARGIN
        return theirs.seconds > ours.seconds * (1 + margin)

    return next((x for x in timed if not any(beats(other, x) for other in timed)), None)


def _in_order(problem: Problem, device: Device, names: Collection[str]) -> list[str]:
    """Those that refuse come last, since a setting may change their minds."""
    willing = by_priority(problem, device.target, Selector(), {})
    able = {x for x in names if not registry().candidates[x].excludes(problem, device.target)}
    return [x for x in willing if x in able] + sorted(able.difference(willing))
