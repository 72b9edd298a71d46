"""Which recording a row means, from the name on it and from the label file's own path."""

import functools
import re
from collections.abc import Iterator

from ..audio.recordings import NameMatcher, is_generic_folder, name_stem

_SUFFIX = re.compile(r"(\.[^./]*)(\.gz)?$", re.IGNORECASE)
# What Raven, BirdNET and people add to the recording's name.
_TOOL_ENDING = re.compile(
    r"((\.table\.\d+|\.birdnet)?\.selections?(\.table)?|\.birdnet\.results(\.r|\.kaleidoscope)?)$",
    re.IGNORECASE,
)
_OWN_ENDING = re.compile(r"[-_. ]+(labels?|annotations?|selections?|events|raven|audacity)$", re.IGNORECASE)


def without_ending(stem: str) -> str:
    """For "a_labels", "a". The recording's own name may end that way too, so this is only a second guess."""
    return _OWN_ENDING.sub("", stem)


class LabelNames:
    """For the label file at `relative` within its folder. An empty name is the one that it is named after."""

    def __init__(self, relative: str, has_one_name: bool = True) -> None:
        self._relative, self._has_one_name = relative, has_one_name
        self._folder = relative[: relative.rfind("/") + 1]

    @functools.cached_property
    def _stems(self) -> list[str]:
        """The likeliest first."""
        stem = _SUFFIX.sub("", self._relative)
        plain = _TOOL_ENDING.sub("", stem)
        return list(dict.fromkeys([plain, stem, without_ending(plain)]))

    def is_named_after(self, name: str) -> bool:
        return self._has_one_name and name_stem(name) in map(name_stem, self._stems)

    def _own(self, name: str) -> list[str]:
        """The recording as the file's own path gives it. The path on a row may be that of another machine."""
        if not name:
            return self._stems
        return [self._folder + re.split(r"[/\\]", name)[-1]] if self.is_named_after(name) else []

    def _meanings(self, name: str) -> Iterator[str]:
        if name:
            if self._folder and not re.match(r"[/\\]|[A-Za-z]:", name):
                yield self._folder + name
            yield name
        yield from (own := self._own(name))
        for path in own:
            *folders, last = path.split("/")
            yield "/".join([*(folder for folder in folders if not is_generic_folder(folder)), last])
        # A name that starts at the root may have more folders than its recording.
        yield from (f"/{path}" for path in own)

    def find(self, matcher: NameMatcher, name: str) -> list[str]:
        """The recordings that fit the likeliest meaning that any fits."""
        return next(filter(None, map(matcher.candidates, self._meanings(name))), [])

    def best(self, name: str) -> str:
        """What to call the recording where there is no audio to look at."""
        if not name:
            return self._stems[0]
        if "/" not in name:
            return self._folder + name
        return self._own(name)[0] if self._folder and self.is_named_after(name) else name
