"""Some of the labels' classes. The sounds of the others are background, and their recordings stay."""

import difflib
from collections.abc import Iterable, Sequence

from ...errors import InputError, option
from .cells import label_key, labels_in


def other_classes(asked: str | Iterable[str], classes: Sequence[str], origin: object) -> list[str]:
    """Those of `classes` that are not asked for. A text may name several, as a sheet's cell does."""
    known = {label_key(name): name for name in classes}
    wanted = set()
    for text in [asked] if isinstance(asked, str) else map(str, asked):
        is_one = label_key(text.strip()) in known
        for name in [text.strip()] if is_one else labels_in(text, several=True):
            if label_key(name) not in known:
                likely = difflib.get_close_matches(name, classes) or classes
                raise InputError(
                    f"{option('classes')}: {origin} has no class {name!r}; it has {', '.join(likely):.200}"
                )
            wanted.add(known[label_key(name)])
    if not wanted:
        raise InputError(f"{option('classes')} names no class")
    return [name for name in classes if name not in wanted]
