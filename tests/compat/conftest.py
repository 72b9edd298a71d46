import sys

import pytest

from dcasefast.compat import peers


@pytest.fixture
def without_peers(monkeypatch):
    """Nothing can be handed on, so a result is our own."""
    for peer in peers.PEERS:
        monkeypatch.setitem(sys.modules, peer, None)
    peers.installed_release.cache_clear()
    yield
    peers.installed_release.cache_clear()


@pytest.fixture
def as_librosa(monkeypatch):
    """Makes the installed librosa pass for another release."""

    def pretend(release):
        monkeypatch.setattr("librosa.__version__", f"{release[0]}.{release[1]}.0")
        peers.installed_release.cache_clear()

    yield pretend
    peers.installed_release.cache_clear()
