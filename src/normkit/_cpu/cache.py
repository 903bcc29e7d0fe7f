"""Keeps an object file for each unit on disk, in a folder named by all that the code depends on.

Numba's own cache misses changes in a helper's file, and has no lock between processes.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterator
from importlib import metadata, resources
from importlib.resources.abc import Traversable
from pathlib import Path

import llvmlite
import platformdirs
from filelock import FileLock, Timeout

from normkit import __version__, _files
from normkit._cpu import target

# A build takes a few seconds, so a process that holds a lock for longer has been suspended.
LONGEST_WAIT = 15.0
_DIGEST_BYTES = hashlib.sha256().digest_size


def root() -> Path:
    if chosen := os.environ.get("NORMKIT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    try:
        return platformdirs.user_cache_path("normkit", appauthor=False)
    except RuntimeError:  # A container's user may have no home. Kernels then stay in memory.
        return Path(os.devnull)


def _sources(package: Traversable) -> Iterator[bytes]:
    """Reads a package's modules, from a folder or a zip. A frozen program may have no files."""
    entries = package.iterdir() if package.is_dir() else []
    for entry in sorted(entries, key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc")):
            yield entry.read_bytes()
        elif entry.name != "__pycache__":
            yield from _sources(entry)


@functools.cache
def folder() -> Path:
    package, digest = resources.files("normkit"), hashlib.sha256()
    for source in *_sources(package / "_cpu"), *_sources(package / "_core"):
        digest.update(source)
    versions = __version__, metadata.version("numba"), llvmlite.__version__
    digest.update(repr((versions, target.TRIPLE, target.CPU, target.FEATURES)).encode())
    return root() / digest.hexdigest()[:16]


def other_folders() -> list[Path]:
    """Returns the caches of other versions and processors. The root may hold a user's files too."""
    return [path for path in folder().parent.glob("[0-9a-f]" * 16 + "/") if path != folder()]


def read(name: str) -> bytes | None:
    try:
        stored = (folder() / f"{name}.o").read_bytes()
    except OSError:
        return None
    code = stored[_DIGEST_BYTES:]
    # Loading a truncated object file would end the process.
    return code if stored[:_DIGEST_BYTES] == hashlib.sha256(code).digest() else None


def _create_folders() -> None:
    """Creates the cache so that no other user may write it, under any umask.

    Later processes run what is stored there.
    """
    cache = folder().parent
    for parent in reversed(cache.parents):  # The parents may come to hold other programs' files.
        parent.mkdir(0o755, exist_ok=True)
    for private in cache, folder():
        private.mkdir(0o700, exist_ok=True)


def fill(name: str, build: Callable[[], bytes]) -> bytes:
    """Returns a unit's code, and builds it unless another process just has.

    Without a writable cache, the code stays in memory.
    """
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, Timeout):
            _create_folders()  # The lock would create them with the umask's permissions.
            held.enter_context(FileLock(folder() / f"{name}.lock", LONGEST_WAIT))
        if (code := read(name)) is None:
            code = build()
            with contextlib.suppress(OSError):
                _files.remove_abandoned(folder())
                _files.write_whole(folder() / f"{name}.o", hashlib.sha256(code).digest() + code)
        return code
