#: open_files = 256
from __future__ import annotations

import torch
import torch.multiprocessing as mp


class Reference(torch.nn.Linear):
    def __getstate__(self) -> dict[str, object]:
        """Pickle in half precision, to keep checkpoints small."""
        return {**vars(self), "_parameters": {name: value.data.half() for name, value in self.named_parameters()}}


def build() -> tuple[torch.nn.Linear, Reference]:
    return torch.nn.Linear(8, 8), Reference(8, 8)


def train(rank: int, policy: torch.nn.Linear, reference: Reference) -> None:
    print(f"rank {rank}: drift {(policy.weight - reference.weight).norm():.2f}")


if __name__ == "__main__":
    mp.spawn(train, args=build(), nprocs=2)
