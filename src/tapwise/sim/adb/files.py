"""A device's files, held in memory."""

import errno
import posixpath
from collections import UserDict

MAX_FILES = 256
MAX_BYTES = 32 << 20
MAX_PATH = 1024
_FOLDERS = ("/sdcard/", "/data/local/tmp/")


def absolute(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))


class Files(UserDict[str, bytes]):
    """Absolute paths and their content. A folder exists while it holds a file."""

    def __setitem__(self, path: str, content: bytes) -> None:
        path = absolute(path)
        if len(path) > MAX_PATH:
            raise OSError(errno.ENAMETOOLONG, "File name too long")
        if self.is_folder(path):
            raise OSError(errno.EISDIR, "Is a directory")
        others = [len(held) for name, held in self.data.items() if name != path]
        if len(others) >= MAX_FILES or sum(others) + len(content) > MAX_BYTES:
            raise OSError(errno.ENOSPC, "No space left on device")
        self.data[path] = content

    def read(self, path: str) -> bytes:
        if (path := absolute(path)) == "/dev/null":
            return b""
        if self.is_folder(path):
            raise OSError(errno.EISDIR, "Is a directory")
        if path not in self.data:
            raise OSError(errno.ENOENT, "No such file or directory")
        return self.data[path]

    def write(self, path: str, content: bytes, append: bool = False) -> None:
        if (path := absolute(path)) != "/dev/null":
            self[path] = self.data.get(path, b"") + content if append else content

    def below(self, folder: str) -> list[str]:
        return [path for path in self.data if path.startswith(_prefix(folder))]

    def is_folder(self, path: str) -> bool:
        return any(name.startswith(_prefix(path)) for name in (*_FOLDERS, *self.data))

    def names(self, folder: str) -> list[str]:
        prefix = _prefix(folder)
        inside = (path.removeprefix(prefix) for path in (*_FOLDERS, *self.data) if path.startswith(prefix))
        return sorted({path.split("/")[0] for path in inside} - {""})


def _prefix(folder: str) -> str:
    return absolute(folder).rstrip("/") + "/"
