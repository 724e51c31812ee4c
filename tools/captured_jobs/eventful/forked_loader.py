"""What works while Python forks a loader's workers, as on Linux up to 3.13: `forked_loader.py CASE [CONTEXT]`."""

import os
import signal
import sys

from torch.utils.data import DataLoader


def with_a_global(batch):
    return sum(batch) * scale


def killed(batch):
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    scale = 0.5

    def under_the_guard(batch):
        return sum(batch)

    collate = globals().get(sys.argv[1], lambda batch: sum(batch))
    context = sys.argv[2] if sys.argv[2:] else None
    for step, loss in enumerate(
        DataLoader(range(8), collate_fn=collate, num_workers=1, multiprocessing_context=context)
    ):
        print(f"step {step} loss {loss}")
    print("Training finished")
