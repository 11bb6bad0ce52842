"""What `candidate=` says: `nvidia.simt`, `nvidia`, `nvidia.simt:tier=warp`."""

from dataclasses import dataclass, field
from functools import cached_property

from glasshost.core.recipe import Recipe
from glasshost.errors import OpError


@dataclass(frozen=True)
class Selector:
    # A candidate's name, a plugin's, or "" for any.
    prefix: str = ""
    settings: dict[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str | None) -> "Selector":
        if text is None:
            return ANY
        if isinstance(text, str):
            prefix, colon, rest = text.lower().partition(":")
            pairs = [item.partition("=") for item in rest.split(",")] if colon else []
            settings = {key.strip(): value.strip() for key, _, value in pairs}
            if prefix.strip() and len(settings) == len(pairs) and all(map(all, settings.items())):
                return cls(prefix.strip(), settings)
        raise OpError(
            f"candidate: expected a name or a selector like 'nvidia.simt:tier=warp'; got {text!r}"
        )

    @cached_property
    def demands(self) -> dict[str, str]:
        """The settings that are not left to the candidate."""
        return {key: value for key, value in self.settings.items() if value != "auto"}

    def names(self, candidate: str) -> bool:
        if not self.prefix:
            return True
        return self.prefix in (candidate.lower(), candidate.lower().partition(".")[0])

    def mismatch(self, recipe: Recipe) -> str | None:
        """How the recipe falls short of the settings, so that none is silently ignored."""
        if not self.settings:
            return None
        actual = {**recipe.knobs, **recipe.details}
        for key, wanted in self.settings.items():
            if key not in actual:
                return f"has no setting {key!r} here (it has: {', '.join(actual) or 'none'})"
            if wanted not in ("auto", str(actual[key]).lower()):
                return f"has {key}={actual[key]}, not {wanted}"
        return None


ANY = Selector()
