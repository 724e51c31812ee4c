"""A FUSE mount that models an object store: a file is uploaded when it is closed, and only one node may write it.

It speaks the kernel's protocol (linux/fuse.h) itself, because the job's environment has no FUSE library.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import struct
from pathlib import Path

from . import linux

_LOOKUP, _GETATTR, _SETATTR, _OPEN, _READ, _WRITE, _RELEASE, _FLUSH, _INIT, _CREATE = (
    1,
    3,
    4,
    14,
    15,
    16,
    18,
    25,
    26,
    35,
)
_UNANSWERED = (2, 36, 42)  # FORGET, INTERRUPT, BATCH_FORGET
_ROOT, _MOST_WRITTEN = 1, 1 << 17


def take_lease(store: Path, name: str, node: int) -> None:
    """The first node to upload a file keeps the right to. Another's upload fails, which its `close` reports as EIO."""
    lease = store / f"{name}.lease"
    with contextlib.suppress(FileExistsError):
        lease.symlink_to(str(node))
    if os.readlink(lease) != str(node):
        raise OSError(errno.EIO, os.strerror(errno.EIO))


class _NodeCache:
    """One node's copies of the store's files, by inode."""

    def __init__(self, store: Path, node: int) -> None:
        self.store, self.node = store, node
        self.inodes: dict[str, int] = {}
        self.content: dict[int, bytearray] = {}
        self.changed: set[int] = set()

    def attributes(self, inode: int) -> bytes:
        mode = stat.S_IFDIR | 0o755 if inode == _ROOT else stat.S_IFREG | 0o644
        size = len(self.content.get(inode, b""))
        return struct.pack("QQ44xIIII12x", inode, size, mode, 1, os.getuid(), os.getgid())

    def entry(self, raw_name: bytes, create: bool) -> bytes:
        name = os.fsdecode(raw_name.partition(b"\0")[0])
        if name not in self.inodes:
            content = bytearray() if create else bytearray((self.store / name).read_bytes())
            self.inodes[name] = _ROOT + 1 + len(self.inodes)
            self.content[self.inodes[name]] = content
        return struct.pack("Q32x", self.inodes[name]) + self.attributes(self.inodes[name])

    def resize(self, inode: int, size: int) -> None:
        self.content[inode] = self.content[inode][:size].ljust(size, b"\0")
        self.changed.add(inode)

    def upload(self, inode: int) -> None:
        if inode in self.changed:
            self.changed.remove(inode)
            name = next(name for name, number in self.inodes.items() if number == inode)
            take_lease(self.store, name, self.node)
            (self.store / name).write_bytes(self.content[inode])

    def answer(self, operation: int, inode: int, body: bytes) -> bytes:
        if operation == _INIT:
            return struct.pack("II12xI", 7, 22, _MOST_WRITTEN)
        if operation == _LOOKUP:
            return self.entry(body, create=False)
        if operation == _CREATE:
            return self.entry(body[16:], create=True) + bytes(16)
        if operation == _OPEN:
            return bytes(16)
        if operation in (_GETATTR, _SETATTR):
            if operation == _SETATTR and struct.unpack_from("I", body)[0] & 8:  # FATTR_SIZE
                self.resize(inode, struct.unpack_from("16xQ", body)[0])
            return bytes(16) + self.attributes(inode)
        if operation in (_READ, _WRITE):
            offset, size = struct.unpack_from("8xQI", body)
            if operation == _READ:
                return bytes(self.content[inode][offset : offset + size])
            self.resize(inode, max(offset + size, len(self.content[inode])))
            self.content[inode][offset : offset + size] = body[40:]
            return struct.pack("I4x", size)
        if operation in (_FLUSH, _RELEASE):
            self.upload(inode)
            return b""
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


def _serve(device: int, cache: _NodeCache) -> None:
    while True:
        request = os.read(device, _MOST_WRITTEN + 4096)
        operation, unique, inode = struct.unpack_from("4xIQQ", request)
        if operation in _UNANSWERED:
            continue
        try:
            failure, reply = 0, cache.answer(operation, inode, request[40:])
        except OSError as error:
            failure, reply = error.errno or errno.EIO, b""
        with contextlib.suppress(FileNotFoundError):  # the caller was interrupted
            os.write(device, struct.pack("IiQ", 16 + len(reply), -failure, unique) + reply)


def mount(store: Path, target: str, node: int) -> None:
    """Give this process its own mount of `store`, as each node has."""
    linux.unshare(linux.MOUNTS)
    device = os.open("/dev/fuse", os.O_RDWR)
    linux.mount("fuse", target, f"fd={device},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}")
    if os.fork() == 0:  # not a thread: a page fault on the mount would wait for it while holding the GIL
        try:
            linux.die_with_parent()
            os.closerange(3, device)  # among them the pipe by which the launcher sees the rank end
            _serve(device, _NodeCache(store, node))
        finally:
            os._exit(0)
    os.close(device)
    os.stat(target)  # until it asks, the kernel takes root for the folder's owner and lets no other user write there
