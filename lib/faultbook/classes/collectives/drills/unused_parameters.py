#: ranks = 2
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head, self.pooler = torch.nn.Linear(8, 1), torch.nn.Linear(8, 8)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return torch.sigmoid(self.head(batch))


dist.init_process_group("gloo")
model = DistributedDataParallel(Model())
for step in range(1, 4):
    model(torch.ones(4, 8)).sum().backward()
    print(f"rank {dist.get_rank()}: step {step} done")
