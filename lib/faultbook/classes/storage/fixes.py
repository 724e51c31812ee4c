"""What to do about a call that failed in a folder."""

import errno
import shlex
from typing import Any

from faultbook.records.base import Fix

ONE_WRITER = Fix(
    "Let one rank of the whole job write each path, not one rank on each host.",
    "if dist.get_rank() == 0:  # not LOCAL_RANK\n    save(path)\ndist.barrier()",
)
STAGE_LOCALLY = Fix(
    "Write to a local disk, then copy the finished file to the mount.",
    "save(local_path)\nshutil.copyfile(local_path, path)",
)
LOCK_ELSEWHERE = Fix(
    "Keep what relies on locks (caches, SQLite) on a local disk, or ask for a mount with locks across hosts:"
    " `flock` on Lustre, `lock,local_lock=none` on NFS."
)
_NO_RENAME = Fix("Write each checkpoint under its final name, then a small marker file, and load only those with one.")
_DRIVER_LOG = Fix("Read why in the log of the mount's driver, or of the kernel.", "dmesg -T | tail")
FULL = (errno.ENOSPC, errno.EDQUOT)
_DEAD = (errno.ENOTCONN, errno.ESTALE, errno.ECONNABORTED, errno.ETIMEDOUT, errno.EHOSTDOWN)


def for_two_hosts(path: str) -> Fix:
    return Fix(
        "To test writers on different hosts, run this on two of them, with the first one's name as HOST.",
        "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint HOST:29500"
        f" -m faultbook preflight --path {shlex.quote(path)}",
    )


def for_space(path: str) -> list[Fix]:
    word = shlex.quote(path)
    text = "Free some room, keep fewer checkpoints, or write elsewhere. Blocks, inodes and quota can each run out."
    return [Fix(text, f"df -h {word}; df -i {word}; quota -s")]


def for_failure(name: str, failure: dict[str, Any], path: str) -> list[Fix]:
    number, word = failure.get("errno"), shlex.quote(path)
    if number in FULL:
        return for_space(path)
    if name == "lock":
        return [LOCK_ELSEWHERE]
    if "hung" in failure:
        return [
            Fix("Check the mount's server or driver, and have it mounted again. Jobs that touch it will hang."),
            Fix("If it is only slow, allow more time.", f"faultbook probe storage --path {word} --deadline 300"),
        ]
    if number in _DEAD:
        return [Fix("The mount has lost its server or driver: have it mounted again."), _DRIVER_LOG]
    if number == errno.EROFS:
        text = "Write elsewhere, or mount it writable: drop `:ro` from the Docker volume or `readOnly` from the pod."
        return [Fix(text), Fix("The kernel also makes a disk read-only after errors.", "dmesg -T | tail")]
    if number in (errno.EACCES, errno.EPERM) and name in ("mount", "write"):
        return [Fix("Give the job's user the right to write there, or write elsewhere.", f"id; namei -l {word}")]
    by_check = {"mmap": [STAGE_LOCALLY], "rename": [_NO_RENAME], "concurrent": [ONE_WRITER]}
    return by_check.get(name, [_DRIVER_LOG, STAGE_LOCALLY])
