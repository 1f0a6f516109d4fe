"""Where the store is when nobody names one: in the program's project, wherever it is started."""

import logging
import os
import sys
import sysconfig
from pathlib import Path

from toolpost.basics.errors import UsageError

DEFAULT_PATH = Path(".toolpost/runs.db")

_PROJECT_FILES = (DEFAULT_PATH, "pyproject.toml", "setup.py", ".git")

logger = logging.getLogger("toolpost")


def of_program() -> Path:
    """In the project of the code that is making an agent, or else in that of the working folder."""
    folder = _callers_folder() or Path.cwd()
    for candidate in (folder, *folder.parents):
        if any((candidate / name).exists() for name in _PROJECT_FILES):
            return candidate / DEFAULT_PATH
    return folder / DEFAULT_PATH


def of_command() -> Path:
    """The nearest one, from the working folder upwards."""
    paths = [folder / DEFAULT_PATH for folder in (Path.cwd(), *Path.cwd().parents)]
    return next((path for path in paths if path.exists()), paths[0])


def take_in_stray_store(path: Path) -> None:
    """A store in the working folder may hold this program's keys, so it is never passed over."""
    stray = DEFAULT_PATH.absolute()
    if not stray.exists() or (path.exists() and path.samefile(stray)):
        return
    if os.path.lexists(path):
        raise UsageError(
            f"There are two stores: {path} of this program's project, and {stray} in the working "
            "folder. Say which to use, with store= or TOOLPOST_STORE."
        )
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.symlink_to(stray)
    logger.warning("This project's store is %s, so %s now links to it.", stray, path)


def _callers_folder() -> Path | None:
    """Of the nearest file on the stack that is neither ours nor of an installed package."""
    ours = Path(__file__).resolve().parents[1]
    installed = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "scripts")]
    frame = sys._getframe().f_back  # noqa: SLF001
    while frame:
        file = Path(frame.f_globals.get("__file__") or "").resolve()
        is_foreign = {"site-packages", "dist-packages"}.intersection(file.parts)
        is_foreign_or_ours = is_foreign or any(map(file.is_relative_to, (ours, *installed)))
        if file.is_file() and not is_foreign_or_ours:
            return file.parent
        frame = frame.f_back
    return None
