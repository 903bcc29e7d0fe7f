"""Writes a file whole or not at all, by renaming a partial file once it is complete.

Processes share the kernel cache, and a benchmark overwrites earlier results, so a full disk or a
killed process must never leave half a file under the final name.
"""

import contextlib
import os
import time
import uuid
from pathlib import Path

_SUFFIX = ".normkit-partial"
# A write takes far less than these seconds, so an older partial file is that of a killed process.
_ABANDONED_AFTER = 3600.0


def write_whole(path: Path, content: bytes) -> None:
    """Writes a file. If that fails, as on a full disk, the folder stays as it was."""
    partial = path.with_name(f".{uuid.uuid4().hex}{_SUFFIX}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def remove_abandoned(folder: Path) -> None:
    """Deletes the partial files that killed processes have left in this folder."""
    for partial in folder.glob(f".*{_SUFFIX}"):
        with contextlib.suppress(OSError):  # Another process may be quicker.
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER:
                partial.unlink()


def save_output(name: str, content: bytes) -> None:
    """Writes a file that the user has named. It may be a link, or a pipe such as /dev/stdout."""
    if os.path.exists(name) and not os.path.isfile(name):
        Path(name).write_bytes(content)
        return
    path = Path(name).resolve()
    remove_abandoned(path.parent)
    write_whole(path, content)
