#: ranks = 4
#: recorder = on
from datetime import timedelta

import torch
import torch.distributed as dist

dist.init_process_group("gloo", timeout=timedelta(seconds=2))
rank, gradient = dist.get_rank(), torch.ones(1024)

for step in range(1, 5):
    loss = torch.tensor([float("nan") if (rank, step) == (3, 3) else 1 / step])
    if loss.isnan():
        dist.all_gather([torch.empty(1) for _ in range(4)], loss)  # to report every rank's loss
    else:
        dist.all_reduce(gradient)
    if rank == 0:
        print(f"step {step} done")
