"""The scratch folder of a private Ray. It can hold patients' pixels, so it must not outlive its run.

The run holds a lock in it. A watchdog, `python scratch.py FOLDER`, waits for that lock, which the system frees
however the run ends.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# Not TMPDIR, because Ray's socket paths must stay short.
_ROOT, _PREFIX, _LOCK = Path("/tmp"), "mr", "mammo-ray.lock"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    for lock in _ROOT.glob(f"{_PREFIX}*/{_LOCK}"):
        _clear_if_abandoned(lock.parent, wait=False)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=_ROOT))
    with (folder / "new.lock").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        # Only now may another start see it.
        (folder / "new.lock").rename(folder / _LOCK)
        quiet = subprocess.DEVNULL
        watchdog = subprocess.Popen(
            [sys.executable, "-P", __file__, folder],
            stdin=quiet,
            stdout=quiet,
            stderr=quiet,
            start_new_session=True,
        )
        try:
            yield folder
        finally:
            watchdog.kill()
            watchdog.wait()
            _clear(folder)


def _clear_if_abandoned(folder: Path, wait: bool) -> None:
    with suppress(OSError), (folder / _LOCK).open() as lock:
        if not folder.is_symlink() and folder.stat().st_uid == os.getuid():
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            _clear(folder)


def _belongs(process: psutil.Process, folder: Path) -> bool:
    """Ray's services name the folder in their arguments. Its agents and workers hide those, but log there."""
    arguments, session = process.cmdline(), f"{folder}/session_"
    if arguments and arguments[0].startswith("ray::"):
        return any(file.path.startswith(session) for file in process.open_files())
    return any(each.startswith("--") and f"={session}" in each for each in arguments)


def _clear(folder: Path) -> None:
    started: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if _belongs(process, folder):
                started |= {process, *process.children(recursive=True)}
    for process in started:
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _clear_if_abandoned(Path(sys.argv[1]), wait=True)
