from __future__ import annotations

import torch
import torch.multiprocessing as mp


class Accuracy:
    def __init__(self) -> None:
        self.correct, self.seen = torch.zeros(1), torch.zeros(1)

    def __getstate__(self) -> dict[str, torch.Tensor]:
        return {name: count.clone() for name, count in vars(self).items()}


class Classifier(torch.nn.Linear):
    def __init__(self) -> None:
        super().__init__(8, 2)
        self.validation_accuracy = Accuracy()


def fit(rank: int, module: Classifier) -> None:
    print(f"rank {rank}: loss {module(torch.ones(8)).square().mean():.2f}")


if __name__ == "__main__":
    mp.spawn(fit, args=(Classifier(),), nprocs=2)  # what Lightning's strategy="ddp_spawn" does
