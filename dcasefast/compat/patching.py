"""Replaces functions of the installed peers with ours, in each module as soon as it is imported."""

import functools
import importlib.machinery
import os
import pkgutil
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import usage
from .peers import PEERS, Release, Unsupported, installed_release
from .replacements import REPLACEMENTS

# Python imports the `sitecustomize` in this folder as it starts, which patches the processes that we start.
STARTUP_FOLDER = os.path.join(os.path.dirname(__file__), "startup")
_TOLD_VARIABLE = "DCASEFAST_COMPAT_UNPATCHED"


class _Replaced(NamedTuple):
    owner: Any  # a module or a class
    name: str
    original: Callable[..., Any]
    wrapper: Callable[..., Any]


class _State:
    def __init__(self) -> None:
        self.is_patched = False
        self.replaced: list[_Replaced] = []


_state = _State()


def patch() -> None:
    """Speeds up the installed librosa, torchaudio, torchlibrosa and transformers in place.

    Their functions and methods that dcasefast has are replaced, so libraries that call them gain too. A call
    that the kernels do not take goes to the original. Nothing is imported: each library is patched when the
    program imports it. A version whose results dcasefast does not know is left alone, with one line on
    standard error. Python processes started afterwards, such as a DataLoader's workers, are patched too.

    Call it before any `from librosa import stft`: a name bound earlier keeps the original.

    Example:
        >>> from dcasefast import compat
        >>> compat.patch()
        >>> import librosa
        >>> spectrum = librosa.stft(librosa.tone(440, duration=1).astype("float32"))
        >>> compat.unpatch()
    """
    if _state.is_patched:
        return
    _state.is_patched = True
    loaded = [sys.modules[name] for name in REPLACEMENTS if sys.modules.get(name) is not None]
    sys.meta_path.insert(0, _finder)
    _set_python_path([STARTUP_FOLDER, *_python_path()])
    for module in loaded:
        _patch_module(module)


def unpatch() -> None:
    """Undoes `patch`. Names that were bound to a replacement in the meantime run the original again.

    Example:
        >>> from dcasefast import compat
        >>> compat.patch()
        >>> compat.unpatch()
    """
    if not _state.is_patched:
        return
    _state.is_patched = False
    if _finder in sys.meta_path:
        sys.meta_path.remove(_finder)
    _set_python_path(_python_path())
    while _state.replaced:
        owner, name, original, wrapper = _state.replaced.pop()
        _rebind(owner, name, wrapper, original)


def _python_path() -> list[str]:
    """The folders of PYTHONPATH, without ours."""
    listed = os.environ.get("PYTHONPATH")
    return [folder for folder in listed.split(os.pathsep) if folder != STARTUP_FOLDER] if listed else []


def _set_python_path(folders: list[str]) -> None:
    if folders:
        os.environ["PYTHONPATH"] = os.pathsep.join(folders)
    else:
        os.environ.pop("PYTHONPATH", None)


def _spelled(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


def _is_known(peer: str) -> bool:
    """Whether we reproduce the installed version. If not, one process of the program says so, once."""
    release, (oldest, newest, _) = installed_release(peer), PEERS[peer]
    if release is not None and oldest <= release <= newest:
        return True
    told = os.environ.get(_TOLD_VARIABLE, "").split()
    if peer not in told:
        os.environ[_TOLD_VARIABLE] = " ".join([*told, peer])
        found = f"{peer} {_spelled(release)}" if release else f"{peer}, of unknown version,"
        known = _spelled(newest) if oldest == newest else f"{_spelled(oldest)} to {_spelled(newest)}"
        print(f"dcasefast: {found} is left unpatched: the known versions are {known}", file=sys.stderr)
    return False


def _patch_module(module: types.ModuleType) -> None:
    if not _state.is_patched or not _is_known(module.__name__.partition(".")[0]):
        return
    for path, replacement in REPLACEMENTS[module.__name__].items():
        class_name, _, name = path.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        original = getattr(owner, name, None)
        if original is None:  # not every known version has every function
            continue
        label = f"{module.__name__.partition('.')[0]} {path.removesuffix('.forward')}"
        wrapper = _wrapper(label, _Replacement(replacement), original)
        _rebind(owner, name, original, wrapper)
        _state.replaced.append(_Replaced(owner, name, original, wrapper))


def _rebind(owner: Any, name: str, old: Callable[..., Any], new: Callable[..., Any]) -> None:
    if isinstance(owner, type):
        setattr(owner, name, new)
        return
    # The peer's other modules hold the function too, if they have imported it.
    peer = owner.__name__.partition(".")[0]
    for module_name, module in list(sys.modules.items()):
        if module is not None and module_name.partition(".")[0] == peer and vars(module).get(name) is old:
            vars(module)[name] = new


class _Replacement:
    """One of our functions, imported at its first call: a program may import a peer and never use it."""

    def __init__(self, path: str) -> None:
        self._path = f"{__package__}.{path}"
        self._function: Callable[..., Any] | None = None

    def function(self) -> Callable[..., Any]:
        if self._function is None:
            if usage.is_compiling():
                raise Unsupported("a compiled graph cannot import")
            found = pkgutil.resolve_name(self._path)
            self._function = getattr(found, "without_peer", found)
        return self._function


def _wrapper(label: str, ours: _Replacement, original: Callable[..., Any]) -> Callable[..., Any]:
    state, tally = _state, usage.tally()

    def call(*args: Any, **kwargs: Any) -> Any:
        if state.is_patched:
            try:
                result = ours.function()(*args, **kwargs)
            except Exception as error:
                # The original decides whether this is an error, and of which type.
                if tally is not None:
                    tally.add(label, error)
            else:
                if tally is not None:
                    tally.add(label, None)
                return result
        return original(*args, **kwargs)

    # TorchScript compiles the original's source, but looks its names up in the wrapper's globals. Each
    # wrapper has a code object of its own, because torch.compile keeps its graphs there.
    namespace = getattr(original, "__globals__", {})
    wrapper = types.FunctionType(call.__code__.replace(), namespace, closure=call.__closure__)
    functools.update_wrapper(wrapper, original)
    vars(wrapper)["__prepare_scriptable__"] = lambda: original
    return wrapper


class _PatchingLoader:
    """Runs a module with its own loader, then patches it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _patch_module(module)


class _PatchingFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in REPLACEMENTS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = finder.find_spec(name, path, target)
            if spec is not None:
                spec.loader = _PatchingLoader(spec.loader)
                return spec
        return None


_finder = _PatchingFinder()
