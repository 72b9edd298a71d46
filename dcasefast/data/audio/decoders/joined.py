"""Several parts of a file as one recording."""

import contextlib
from collections.abc import Iterator

import numpy as np

from ..conversion import conformed
from .base import Decoder, Part, Reading, Undecodable, silence, skipping

_MAX_RATE_RATIO = 1000


class JoinedDecoder(Decoder):
    """Has the highest rate and the most channels of its parts, so that none of them loses anything."""

    def __init__(self, parts: list[Part]) -> None:
        self._parts: list[Part] = []
        self._unreadable_bytes = 0
        rates, channels, seconds, errors = set(), 0, 0.0, []
        for part in parts:
            try:
                decoder = part.open(part.view)
            except Undecodable as error:
                errors.append(error)
                self._unreadable_bytes += part.view.size
                continue
            decoder.close()
            self._parts.append(part)
            rates.add(decoder.rate)
            channels = max(channels, decoder.channels)
            seconds += decoder.length / decoder.rate + part.lost.silenced
        if not self._parts:
            raise errors[0]
        if max(rates) > _MAX_RATE_RATIO * min(rates):
            raise Undecodable.of_rate(min(rates))
        super().__init__(max(rates), channels, round(seconds * max(rates)))

    def blocks(self, start: int, reading: Reading) -> Iterator[np.ndarray]:
        # Only decoding tells exactly how long a part is, so an excerpt is found by decoding up to it.
        if len(self._parts) == 1 and not self._parts[0].lost.silenced:
            return self._from(start, reading)
        return skipping(self._from(0, reading._replace(block_size=max(reading.block_size, 4096))), start)

    def _from(self, start: int, reading: Reading) -> Iterator[np.ndarray]:
        reading.losses.unreadable_bytes += self._unreadable_bytes
        for part in self._parts:
            with contextlib.closing(part.open(part.view)) as decoder:
                if (decoder.rate, decoder.channels) == (self.rate, self.channels):
                    yield from decoder.blocks(start, reading)
                else:
                    size = max(1, reading.block_size * decoder.rate // self.rate)
                    blocks = decoder.blocks(0, reading._replace(block_size=size))
                    yield from conformed(blocks, decoder.rate, self.rate, self.channels)
            reading.losses.add(part.lost)
            yield from silence(round(part.lost.silenced * self.rate), self.channels, reading.block_size)
