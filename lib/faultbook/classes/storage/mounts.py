"""What each kind of mount is known to do, or not to do, to a training job."""

from msgspec import Struct

from faultbook.workers.storage import Mount

# Only these are cleared from one host. A type that we do not know may well be shared.
_LOCAL = {
    *("bcachefs", "btrfs", "erofs", "exfat", "ext2", "ext3", "ext4", "f2fs", "jfs", "ntfs3", "reiserfs", "squashfs"),
    *("devtmpfs", "overlay", "ramfs", "rootfs", "tmpfs", "vfat", "xfs", "zfs"),
}
_OBJECT_STORES = {
    "blobfuse": [
        "A file is uploaded when it is closed, so a failed upload appears as EIO from close.",
        "Two hosts must not write one file, and a lock holds on one host only.",
        "By default a name stays cached for 120 s, even one that was missing.",
    ],
    "gcsfuse": [
        "When two hosts write one file the first to close wins, and the others get ESTALE.",
        "Renaming a folder is atomic only in a hierarchical bucket.",
        "By default attributes stay cached for 60 s, and a missing name for 5 s.",
    ],
    "mountpoint-s3": [
        "Writes must be sequential, or fail with EINVAL: `numpy.memmap` cannot write here.",
        "Replacing a file needs `--allow-overwrite`, and removing one `--allow-delete`.",
        "Rename and append work only on S3 Express, `lockf` is unsupported, and writers are not coordinated.",
    ],
    "s3fs": [
        "Rename is not atomic, and an append or a random write rewrites the whole object.",
        "Writers on several hosts are not coordinated.",
        "By default a name stays cached for 900 s, even one that was missing.",
    ],
}
_NFS = [
    "A write error can appear as late as close, and appends from several hosts can corrupt a file.",
    "By default attributes stay cached for up to 60 s, so a file that one host wrote can be missing on another.",
]
_IN_MEMORY = ["Its files take memory, count against the memory limit, and are lost at a restart."]
_BY_TYPE = {
    "nfs": _NFS,
    "nfs4": _NFS,
    "tmpfs": _IN_MEMORY,
    "ramfs": _IN_MEMORY,
    "overlay": ["This is normally a container's own layer: its files are lost with the container."],
}
_OTHER_FUSE = ["Its driver decides what mmap, rename and locks mean, and may report a failed write only at close."]
_LOCAL_LOCKS = {"nolock", "localflock", "local_lock=all", "local_lock=flock", "local_lock=posix"}


class MountKind(Struct):
    name: str
    shared: bool  # other hosts may write to it too
    object_store: bool
    limits: list[str]
    local_locks: str  # the option that keeps locks from reaching other hosts, if any


def kind_of(mount: Mount) -> MountKind:
    kind, options = mount["type"], set(mount["options"])
    fuse = kind.startswith("fuse")
    # Some drivers put their name in the type, and others, whose type is plain `fuse`, in the source.
    driver = kind.partition(".")[2] or mount["source"]
    store = next((name for name in _OBJECT_STORES if fuse and driver.startswith(name)), "")
    limits = [*(_OBJECT_STORES.get(store) or _BY_TYPE.get(kind) or (_OTHER_FUSE if fuse else []))]
    local_locks = min(options & _LOCAL_LOCKS, default="")
    if local_locks:
        limits.append(f"With `{local_locks}` a lock holds on one host only.")
    if "noflock" in options:
        limits.append("With `noflock` every lock fails with ENOSYS.")
    if kind in ("nfs", "nfs4") and options & {"soft", "softerr"}:
        limits.append("It is a soft mount: a slow server turns into a failed call, and perhaps lost data.")
    return MountKind(f"{driver} (FUSE)" if fuse else kind, kind not in _LOCAL, bool(store), limits, local_locks)
