"""What the drop-ins for `load` share."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from .peers import Unsupported

if TYPE_CHECKING:
    from ..data.audio import AudioReader

_LOSSLESS = ("PCM_U8", "PCM_S8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")
_LOSSY_SUFFIXES = (".m4a", ".mp3", ".ogg", ".opus")


@contextlib.contextmanager
def opened(source: Any, sample_rate: float | None, mono: bool, only_plain: bool) -> Iterator["AudioReader"]:
    """A reader of a path or an open file, which after an error is back where it was, for the peer.

    With `only_plain`, anything that another decoder might read differently is left to the peer: lossy
    formats, damage, and a header that does not give the true length.
    """
    # These take longer to import than a short script runs.
    import soundfile

    from ..data.audio import AudioReader

    is_path = isinstance(source, str | os.PathLike)
    if not is_path and not hasattr(source, "readinto"):
        raise InputError(f"expected a file's name or an open binary file, got {type(source).__name__}")
    if only_plain and is_path and os.fsdecode(source).lower().endswith(_LOSSY_SUFFIXES):
        raise Unsupported("the original decodes lossy formats")  # opening them twice is slow
    position = None if is_path else source.tell()
    try:
        stated = None
        if only_plain:
            with soundfile.SoundFile(source) as header:
                if header.subtype not in _LOSSLESS:
                    raise Unsupported("the original decodes lossy formats")
                stated = header.frames
            if position is not None:
                source.seek(position)
        with AudioReader(source, sample_rate, mono, refuse_cancelling=False) as reader:
            if only_plain and reader.source_length != stated:
                raise Unsupported("the file's header does not give its length")
            yield reader
        if only_plain and reader.remark:
            raise Unsupported("the file is damaged")
    except Exception:
        if position is not None:
            source.seek(position)
        raise
