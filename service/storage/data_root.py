"""Files that callers name with `path` and `out_path`. Every method blocks."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from service.core.errors import Problem, StartupError, quote
from service.core.settings import Settings
from service.memory.content import OnDisk
from service.memory.files import full_disk_reported
from service.storage.disk import reserve


def _inside(folder: Path, real: str) -> str | None:
    """Like `relative_to`, which would be most of the cost of listing and opening a part."""
    prefix, real = str(folder).rstrip("/") + "/", real.rstrip("/") + "/"
    return real[len(prefix) :] or "." if real.startswith(prefix) else None


class DataRoot:
    def __init__(self, settings: Settings) -> None:
        self._root = settings.data_root and settings.data_root.resolve()
        if self._root and not self._root.is_dir():
            raise StartupError(f"SORTYARD_DATA_ROOT is not a folder: {self._root}")
        own = (settings.state_dir, settings.cache_dir, settings.api_keys_file)
        self._servers_own = [path.resolve() for path in own if path]

    def open(self, path: str) -> OnDisk:
        with self.folder_of(path) as (folder, name):
            # Without O_NONBLOCK, opening a named pipe waits for a writer.
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise Problem("invalid_option", f"{quote(path)} is not a regular file. Name one that is.")
        return OnDisk(descriptor)

    def check_target(self, path: str, overwrite: bool) -> None:
        """Refuses before the job what `publish` would refuse after it."""
        with self.folder_of(path) as (folder, name), suppress(FileNotFoundError):
            if not os.access(".", os.W_OK, dir_fd=folder):
                raise PermissionError(errno.EACCES, "its folder is not writable")
            if not stat.S_ISREG(os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode):
                raise Problem("conflict", f"{quote(path)} exists and is not a regular file. Choose another name.")
            if not overwrite:
                raise FileExistsError(errno.EEXIST, "")

    def draft(self, path: str, size: int) -> "Draft":
        """Room beside `path` for a file that nobody sees until it is published."""
        with self.folder_of(path) as (folder, _), full_disk_reported(size):
            return Draft(folder, size)

    def publish(self, path: str, draft: "Draft", overwrite: bool) -> None:
        """The file appears whole or not at all."""
        with self.folder_of(path) as (folder, name), full_disk_reported(draft.size):
            try:
                draft.finish()
                if overwrite:
                    with suppress(FileNotFoundError):
                        os.fchmod(draft.descriptor, os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode & 0o777)
                    os.rename(draft.name, name, src_dir_fd=draft.folder, dst_dir_fd=folder)
                else:  # this fails if the name was taken since
                    os.link(draft.name, name, src_dir_fd=draft.folder, dst_dir_fd=folder)
            finally:
                draft.unlink()
            os.fsync(folder)

    def relative(self, path: str) -> Path:
        """From the root, with no links on the way."""
        if self._root is None:
            raise Problem("forbidden", "This server has no SORTYARD_DATA_ROOT. Send the data in the body.")
        with _explained(path):
            real = os.path.realpath(self._root / path)
        if (inside := _inside(self._root, real)) is None or any(_inside(own, real) for own in self._servers_own):
            raise Problem("forbidden", f"{quote(path)} is outside the data root. Name a file inside it.")
        return Path(inside)

    def leads_to_folder(self, path: str) -> bool:
        """Wherever that is, so it is only for choosing which paths to try."""
        return self._root is not None and os.path.isdir(self._root / path)

    def is_servers_own(self, relative: Path) -> bool:
        return self._root is not None and self._root / relative in self._servers_own

    @contextmanager
    def folder_of(self, path: str) -> Iterator[tuple[int, str]]:
        """Links are resolved first, and the walk follows none, so one swapped in meanwhile leads nowhere."""
        *steps, name = self.relative(path).parts or (".",)
        assert self._root is not None
        with _explained(path):
            folder = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY)
            try:
                for step in steps:
                    parent, folder = folder, os.open(step, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                    os.close(parent)
                yield folder, name
            finally:
                os.close(folder)


class Draft(OnDisk):
    def __init__(self, folder: int, size: int) -> None:
        self.name = f".sortyard-{secrets.token_hex(8)}"
        try:
            # A file with no name leaves nothing behind if the process is killed.
            descriptor, self._named = os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o666, dir_fd=folder), False
        except OSError:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            descriptor, self._named = os.open(self.name, flags, 0o666, dir_fd=folder), True
        self.folder = folder
        try:
            reserve(descriptor, 0, size)
            self.folder = os.dup(folder)
        except BaseException:
            self.unlink()
            os.close(descriptor)
            raise
        super().__init__(descriptor)

    def finish(self) -> None:
        os.fsync(self.descriptor)
        if not self._named:
            os.link(f"/proc/self/fd/{self.descriptor}", self.name, dst_dir_fd=self.folder)
            self._named = True

    def unlink(self) -> None:
        if self._named:
            with suppress(FileNotFoundError):
                os.unlink(self.name, dir_fd=self.folder)
            self._named = False

    def close(self) -> None:
        self.unlink()
        os.close(self.folder)
        super().close()


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except ValueError:
        raise Problem("invalid_option", f"{quote(path)} is not a valid path. Correct it.") from None
    except (FileNotFoundError, NotADirectoryError):
        raise Problem("not_found", f"{quote(path)} or its folder does not exist under the data root.") from None
    except FileExistsError:
        raise Problem("conflict", f"{quote(path)} exists. Give overwrite=true to replace it.") from None
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ELOOP):
            raise Problem("forbidden", f"The server may not use {quote(path)}: {error.strerror}.") from None
        if error.errno in (errno.ENAMETOOLONG, errno.EISDIR, errno.ENXIO):
            raise Problem("invalid_option", f"{quote(path)} cannot be used: {error.strerror}.") from None
        raise
