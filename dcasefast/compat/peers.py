"""The libraries that the drop-ins stand in for, and how a name or a call is handed on to one of them."""

import copyreg
import functools
import importlib
import importlib.machinery
import importlib.util
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeVar, cast

from ..errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])
Release = tuple[int, int]
_PREFIX = f"{__package__}."


class Peer(NamedTuple):
    """The first and the last release whose results we reproduce, and the class of its own errors."""

    oldest: Release
    newest: Release
    error: str | None = None


PEERS = {
    "librosa": Peer((0, 11), (1, 1), "librosa:ParameterError"),
    "torchaudio": Peer((2, 11), (2, 11), "builtins:RuntimeError"),
    "torchlibrosa": Peer((0, 1), (0, 1)),
    "transformers": Peer((4, 57), (5, 27)),
}


class Unsupported(InputError):
    """The peer takes these arguments and we do not. The message is a short reason, for the report."""


class Refused(InputError):
    """A mistake that the peer would let through. A drop-in raises it; `patch` leaves the call to the peer."""


def is_installed(peer: str) -> bool:
    spec = importlib.util.find_spec(peer)
    # A program may have put our drop-in into sys.modules under the peer's name.
    return spec is not None and spec.name == peer


@functools.cache
def installed_release(peer: str) -> Release | None:
    """The peer's major and minor version, found without importing it."""
    version = getattr(sys.modules.get(peer), "__version__", None)
    if version is None and is_installed(peer):
        from importlib import metadata

        version = next((found.version for found in metadata.distributions(name=peer)), None)
    numbers = re.match(r"(\d+)\.(\d+)", version or "")
    return (int(numbers[1]), int(numbers[2])) if numbers else None


def _advice(peer: str) -> str:
    return f"{peer} itself is needed for that: pip install {peer}"


class _JointErrorType(type):
    """Pickles by its bases, because a DataLoader's worker sends an error's class to its parent."""


@functools.cache
def _joint_error(*kinds: type) -> Any:
    bases = [
        kind for kind in dict.fromkeys(kinds) if sum(issubclass(other, kind) for other in set(kinds)) == 1
    ]
    return _JointErrorType(kinds[-1].__name__, tuple(bases), {"kinds": kinds, "__module__": __package__})


copyreg.pickle(_JointErrorType, lambda joint: (_joint_error, cast(Any, joint).kinds))


def _as_peers_error(ours: InputError, peer: str, *kinds: type) -> BaseException:
    """Our message, in an error that handlers written for either library catch."""
    if path := PEERS[peer].error:
        kinds = (pkgutil.resolve_name(path), *kinds)
    return _joint_error(InputError, *kinds)(str(ours))


def drop_in(path: str) -> Callable[[Function], Function]:
    """Makes a function stand in for the peer's at `path`, such as "librosa.feature:mfcc".

    Whatever call it cannot complete goes to the peer, so it must leave its arguments as they were when it
    raises. `without_peer` on the result is the function itself.
    """
    peer = re.split("[.:]", path)[0]

    def decorate(ours: Function) -> Function:
        @functools.wraps(ours)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return ours(*args, **kwargs)
            except Exception as error:
                if is_installed(peer):
                    problem = error
                elif isinstance(error, Unsupported):
                    raise Unsupported(f"{error}; {_advice(peer)}") from None
                else:
                    raise
            if isinstance(problem, Refused):
                raise _as_peers_error(problem, peer)
            try:
                return pkgutil.resolve_name(path)(*args, **kwargs)
            except MemoryError:
                raise
            except Exception as error:
                if isinstance(problem, Unsupported) or not isinstance(problem, InputError):
                    raise
                if isinstance(error, ImportError):  # the peer lacks a part, so it has no verdict
                    raise _as_peers_error(problem, peer) from None
                raise _as_peers_error(problem, peer, type(error)) from error

        vars(call).update(without_peer=ours, __prepare_scriptable__=lambda: pkgutil.resolve_name(path))
        return cast(Function, call)

    return decorate


def _is_ours(name: str) -> bool:
    parent = sys.modules[name.rpartition(".")[0]]
    if not parent.__name__.startswith(_PREFIX):
        return False
    return importlib.machinery.PathFinder.find_spec(name, parent.__path__) is not None


def hand_on(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of one of our modules: it finds missing names in the peer's module of that path."""
    theirs = module.removeprefix(_PREFIX)
    peer = theirs.partition(".")[0]
    # Only a package can have submodules imported from it, and the peer's module may be one.
    vars(sys.modules[module]).setdefault("__path__", [])

    def find(name: str) -> Any:
        # Tools probe every loaded module for private names, which must not import a peer.
        is_probe = name.startswith("__") or (name.startswith("_") and peer not in sys.modules)
        if name != "__version__" and is_probe:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        if _is_ours(f"{module}.{name}"):
            return importlib.import_module(f"{module}.{name}")
        if not is_installed(peer):
            raise AttributeError(f"{module} has no {name!r}; {_advice(peer)}")
        return getattr(importlib.import_module(theirs), name)

    return find


class _PeerModules:
    """Makes `import dcasefast.compat.librosa.display` give the peer's module."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        theirs = name.removeprefix(_PREFIX)
        peer, _, rest = theirs.partition(".")
        if theirs == name or peer not in PEERS or not rest or _is_ours(name):
            return None
        if not is_installed(peer):
            raise ModuleNotFoundError(f"there is no {name}; {_advice(peer)}", name=peer)
        if importlib.util.find_spec(theirs) is None:
            return None
        return importlib.machinery.ModuleSpec(name, cast(Any, self))

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(module.__name__.removeprefix(_PREFIX))


sys.meta_path.insert(0, _PeerModules())
