"""Keeps a rerun's Python processes inside the throwaway copy: it leads their imports there, and stops other writes.

It sees Python's own file functions, sqlite3, torch's savers and safetensors. It does not see other compiled code, other
programs or the network. It runs as Python starts, so it needs only the standard library.
"""

from __future__ import annotations

import _thread
import contextlib
import errno
import functools
import os
import stat
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import BuiltinFunctionType, ModuleType
from typing import Any

STOPPED = "stopped"
"""The file in the temporary folder that lists the paths which a rerun was about to write."""
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CHANGE_A_FILE = ("os.truncate", "os.chmod", "os.chown", "os.utime")
# For each audit event, where its paths are among its arguments. Their `dir_fd`s come last.
_CHANGE_A_NAME = {
    "os.mkdir": [0],
    "os.remove": [0],
    "os.rmdir": [0],
    "shutil.rmtree": [0],
    "os.rename": [0, 1],
    "os.link": [0, 1],
    "os.symlink": [1],
}
_STREAMS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")
_SHARED_MEMORY = ("/dev/shm/pym-", "/dev/shm/psm_", "/dev/shm/torch_", "/dev/shm/joblib")
_root = _folder = ""
_allowed: list[str] = []


def copy_of(folder: str, root: str) -> str:
    """Where a folder's copy lies in the temporary folder. It keeps its whole path, so that `..` leads somewhere."""
    return os.path.join(root, "copy", os.path.splitdrive(folder)[1].lstrip(os.sep))


def install(root: str, folder: str) -> None:
    global _root, _folder
    _root, _folder = root, folder
    records = os.environ["DTYPE_AUTOFIX_SESSION"].partition(":")[2]
    _allowed.extend(os.path.realpath(each) for each in (root, records, *_caches()))
    sys.addaudithook(_audit)
    # The audit event of `os.open` leaves out its `dir_fd`.
    _check_before(os, "open", lambda path, flags, *_, dir_fd=None, **__: flags & _WRITES and _beneath(path, dir_fd))
    os.supports_dir_fd.update([os.open] if os.mkdir in os.supports_dir_fd else [])
    sys.meta_path.insert(0, _IntoTheCopy())


def _caches() -> list[str]:
    """Not all of ~/.cache, where some programs keep their checkpoints."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    hugging_face = os.environ.get("HF_HOME") or os.path.join(cache, "huggingface")
    named = "HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_DATASETS_CACHE TRANSFORMERS_CACHE TORCH_EXTENSIONS_DIR MPLCONFIGDIR"
    return [
        *(os.path.join(hugging_face, name) for name in ("hub", "datasets", "modules", "xet", "metrics", "evaluate")),
        *(os.path.join(cache, name) for name in ("torch", "torch_extensions", "matplotlib")),
        *(os.path.join(os.environ[name], "hub") for name in ["TORCH_HOME"] if os.environ.get(name)),
        *filter(None, map(os.environ.get, named.split())),
        os.path.expanduser("~/.triton"),
        os.path.expanduser("~/.config/matplotlib"),
    ]


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "open":
        if args[2] & _WRITES:
            require_inside(args[0])
    elif event == "sqlite3.connect":
        name = os.fsdecode(args[0])
        if not any(each in name for each in (":memory:", "mode=ro", "mode=memory")):
            require_inside(name.removeprefix("file:").partition("?")[0] if name.startswith("file:") else name)
    elif event in _CHANGE_A_FILE:
        require_inside(_beneath(args[0], args[-1] if event != "os.truncate" else None))
    elif event in _CHANGE_A_NAME:
        positions = _CHANGE_A_NAME[event]
        for position, handle in zip(positions, args[-len(positions) :]):
            if not (event == "os.mkdir" and os.path.lexists(_beneath(args[0], handle))):
                require_inside(_beneath(args[position], handle), event in ("os.link", "shutil.rmtree"))


def _beneath(name: Any, handle: Any) -> Any:
    """The path of a name that is relative to a `dir_fd`. Only Linux tells which folder that is."""
    if not (isinstance(handle, int) and handle >= 0 and isinstance(name, (str, bytes, os.PathLike))):
        return name
    with contextlib.suppress(OSError):
        return os.path.join(os.readlink(f"/proc/self/fd/{handle}"), os.fsdecode(name))
    return None


def require_inside(name: Any, follows_a_link: bool = True) -> None:
    if not isinstance(name, (str, bytes, os.PathLike)) or os.fsdecode(name).startswith(_STREAMS + _SHARED_MEMORY):
        return
    parent, last = os.path.split(os.fsdecode(name).rstrip(os.sep))
    path = os.path.realpath(os.fsdecode(name)) if follows_a_link else os.path.join(os.path.realpath(parent), last)
    # A cache that holds the user's folder is no excuse for a write into that.
    is_the_users = _is_under(path, _folder)
    if any(_is_under(path, each) and not (is_the_users and _is_under(_folder, each)) for each in _allowed):
        return
    with contextlib.suppress(OSError):
        if follows_a_link and stat.S_ISCHR(os.stat(path).st_mode):  # Such as /dev/null and a terminal.
            return
    with contextlib.suppress(OSError), open(os.path.join(_root, STOPPED), "ab") as file:
        file.write(os.fsencode(path) + b"\n")
    raise PermissionError(errno.EACCES, "dtype-autofix: a rerun may not write outside its copy of the folder", path)


def _is_under(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder.rstrip(os.sep) + os.sep)


def wrap_torch(torch: ModuleType) -> None:
    """`torch.save`, `torch.export.save` and TorchScript write from C++."""
    savers = (
        (torch._C.PyTorchFileWriter, "__init__"),
        (torch._C.ScriptModule, "save"),
        (torch._C.ScriptFunction, "save"),
    )
    for owner, name in savers:
        _check_before(owner, name, lambda self, filename=None, *_, **__: filename)
    for owner in torch, torch.UntypedStorage:
        _check_before(owner, "from_file", lambda filename, shared=False, *_, **__: shared and filename)


def wrap_safetensors(safetensors: ModuleType) -> None:
    _check_before(safetensors, "serialize_file", lambda tensor_dict, filename, *_, **__: filename)


def _check_before(owner: Any, name: str, path_in: Callable[..., Any]) -> None:
    function = getattr(owner, name)

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        require_inside(path_in(*args, **kwargs))
        return function(*args, **kwargs)

    # A builtin does not bind like a method, and old pathlib keeps `os.open` in a class.
    is_a_builtin = isinstance(function, BuiltinFunctionType)
    setattr(owner, name, functools.update_wrapper(_Unbound(checked), function) if is_a_builtin else checked)


class _Unbound(functools.partial):
    def __get__(self, *_: Any) -> Any:
        return self


class _IntoTheCopy:
    """Loads a module from the copy where it is found in the user's folder, as through an editable install."""

    def __init__(self) -> None:
        self._searching: set[tuple[int, str]] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (search := (_thread.get_ident(), name)) in self._searching:  # Other finders ask all the others too.
            return None
        self._searching.add(search)
        try:
            specs = (each.find_spec(name, path, target) for each in list(sys.meta_path) if hasattr(each, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._searching.discard(search)
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return spec
        copy = copy_of(origin := os.path.realpath(spec.loader.path), _root)
        is_copied = _is_under(origin, _folder) and os.path.exists(copy) and _is_under(os.path.realpath(copy), _root)
        return spec_from_file_location(name, copy) if is_copied else spec
