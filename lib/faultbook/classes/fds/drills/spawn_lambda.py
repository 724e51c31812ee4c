from typing import Any

import torch.multiprocessing as mp


def train(rank: int, schedule: Any) -> None:
    print(f"rank {rank}: learning rate {schedule(10):.3f}")


if __name__ == "__main__":
    mp.spawn(train, args=(lambda step: 0.9**step,), nprocs=1)
