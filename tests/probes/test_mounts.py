import pytest
from faultbook.classes.storage.mounts import kind_of
from faultbook.workers.storage import mount_of

MOUNTINFO = r"""
20 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw
21 20 0:40 / /data rw shared:2 master:3 - nfs4 filer:/data rw,vers=4.2,soft,local_lock=all,addr=192.0.2.1
22 21 0:41 / /data/my\040blobs rw - fuse blobfuse2 rw,user_id=0
23 20 0:42 / /bucket rw - fuse.gcsfuse runs rw
24 20 0:43 / /s3 rw - fuse mountpoint-s3 rw
25 20 0:44 / /share ro - cifs //filer/share rw,username=trainer
26 20 0:45 / /twice rw - xfs /dev/sdb rw
27 26 0:46 / /twice rw - newfs  rw
"""


@pytest.mark.parametrize(
    ("path", "name", "shared", "limit"),
    [
        ("/database", "ext4", False, ""),
        ("/data", "nfs4", True, "soft mount"),
        ("/data/my blobs/run", "blobfuse2 (FUSE)", True, "EIO from close"),
        ("/bucket/a", "gcsfuse (FUSE)", True, "ESTALE"),
        ("/s3", "mountpoint-s3 (FUSE)", True, "sequential"),
        ("/twice", "newfs", True, ""),
    ],
)
def test_the_mount_of_a_path_and_its_limits(path, name, shared, limit):
    kind = kind_of(mount_of(MOUNTINFO, path))
    assert (kind.name, kind.shared, bool(kind.limits)) == (name, shared, bool(limit))
    assert limit in " ".join(kind.limits)


def test_the_kernels_mount_id_wins_over_the_path():
    assert mount_of(MOUNTINFO, "/data/my blobs", "21")["type"] == "nfs4"


def test_options_that_name_users_and_addresses_are_dropped():
    assert mount_of(MOUNTINFO, "/share")["options"] == ["ro"]
    assert mount_of(MOUNTINFO, "/data")["options"] == ["local_lock=all", "soft", "vers=4.2"]


def test_a_mount_that_cannot_be_found_is_not_taken_for_local():
    assert kind_of(mount_of("", "/data")).shared
