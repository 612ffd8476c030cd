"""Makes this process keep Windows's rules for files, so that Linux shows what would fail there."""

import builtins
import errno
import io
import os
import shutil
from pathlib import Path

import psutil


def impose_on_text(monkeypatch):
    """A code page and CRLF, wherever a call leaves them to the system."""
    real_open = io.open

    def open_as_windows(
        file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, *rest, **options
    ):
        if "b" not in mode:
            encoding = "cp1252" if encoding in (None, "locale") else encoding
            newline = "\r\n" if newline is None and "r" not in mode else newline
        return real_open(file, mode, buffering, encoding, errors, newline, *rest, **options)

    for module in (io, builtins):
        monkeypatch.setattr(module, "open", open_as_windows)


def impose(monkeypatch):
    """Those, no symlinks, no renaming over a file, and no moving or removing one that is in use."""
    impose_on_text(monkeypatch)
    real_rmtree = shutil.rmtree

    def unless_in_use(function):
        def checked(*paths, **options):
            if not options.get("dir_fd"):  # as within `rmtree`, which has been checked
                _refuse_if_in_use(*paths)
            return function(*paths, **options)

        return checked

    def rmtree(path, ignore_errors=False, **options):
        if not ignore_errors:
            _refuse_if_in_use(path)
        real_rmtree(path, ignore_errors, **options)

    def rename(source, target):
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, "Cannot create a file that exists", str(target))
        os.replace(source, target)  # noqa: PTH105

    def symlink(*unused, **options):
        raise OSError(errno.EINVAL, "A required privilege is not held by the client")

    for name in ("remove", "unlink", "replace"):
        monkeypatch.setattr(os, name, unless_in_use(getattr(os, name)))
    monkeypatch.setattr(os, "rename", rename)
    monkeypatch.setattr(os, "symlink", symlink)
    monkeypatch.setattr(shutil, "rmtree", rmtree)


def _refuse_if_in_use(*paths):
    """A file that is open or mapped, or a folder that holds one."""
    maps = Path("/proc/self/maps").read_bytes().splitlines()
    in_use = {os.fsdecode(line[line.index(b"/") :]) for line in maps if b"/" in line}
    in_use |= {file.path for file in psutil.Process().open_files()}
    for path in map(os.path.realpath, paths):
        for file in in_use:
            if f"{file}/".startswith(f"{path}/"):
                raise PermissionError(errno.EACCES, "The file is in use", file)
