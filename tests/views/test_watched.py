import pytest
from faultbook.classes import all_classes
from faultbook.records.live import Frame, Process, Sample, StackGroup, Stacks, Stall, Watched
from faultbook.units import GIB, MIB
from faultbook.views import figures, text, watched
from faultbook.views.blocks import Picture


def run(steps=40, step_s=1.0, ranks=8):
    samples = [
        Sample(
            at_s=step * step_s,
            fds={str(100 + rank): 30 + rank + (rank == 2) * 990 * step // steps for rank in range(ranks)},
            rss_bytes={str(100 + rank): (900 + 20 * rank + step) * MIB for rank in range(ranks)},
            shm_bytes=64 * MIB * step // steps,
            shm_total_bytes=64 * MIB,
            memory_bytes=8 * GIB + 8 * GIB * step // steps,
            memory_limit_bytes=16 * GIB,
            oom_kills=int(step == steps),
            disk_free_bytes={"/": 900 * GIB, "/data": (steps - step) * GIB},
            gpu_bytes={str(rank): (30 + rank) * GIB for rank in range(ranks)},
            gpu_total_bytes={str(rank): 80 * GIB for rank in range(ranks)},
        )
        for step in range(steps + 1)
    ]
    odd = StackGroup(ranks=[2], pids=[102], frames=[Frame("save\x1b[2J", "train.py", 9)], odd=True)
    rest = StackGroup(ranks=[0, 1], pids=[100, 101], frames=[Frame("step", "train.py", 5)], collective="barrier")
    end_s = steps * step_s
    return Watched(
        command=["torchrun", "train.py"],
        host="node7",
        returncode=-9,
        duration_s=end_s,
        processes=[Process(pid=100 + rank, name="python", rank=rank, fd_limit=1024) for rank in range(ranks)],
        samples=samples,
        stalls=[Stall(since_s=0.8 * end_s, at_s=0.9 * end_s, file="f", stacks=Stacks(pid=1, groups=[odd, rest]))],
    )


@pytest.mark.parametrize(
    ("name", "title"),
    [
        ("shm", "/dev/shm peaked at 64 MiB of 64 MiB (100%)"),
        ("fds", "Descriptors peaked at 1,022 of 1,024, in rank 2"),
        ("memory", "The cgroup's memory peaked at 16 GiB of 16 GiB (100%), and the kernel killed 1 process"),
        ("storage", "The fullest disk, /data, had 0 B free at worst"),
        ("gpu", "GPU 7 peaked at 37 GiB of 80 GiB (46%)"),
    ],
)
def test_each_class_has_a_picture_whose_title_is_the_finding(name, title):
    (picture,) = watched.pictures(run(), name)
    assert picture.title == title
    assert figures.png(picture).startswith(b"\x89PNG")


def test_collectives_show_the_stall_s_stacks():
    blocks = watched.pictures(run(), "collectives")
    assert not any(isinstance(block, Picture) for block in blocks)
    assert "ODD ONE OUT: Rank 2 is in `save` (train.py:9)" in text.render(blocks)


def test_what_was_not_measured_is_not_drawn():
    bare = Watched(command=["true"], host="node7", samples=[Sample(at_s=0)])
    assert not any(watched.pictures(bare, name) for name in [*all_classes(), None])
    assert repr(bare).startswith("NO END RECORDED")
