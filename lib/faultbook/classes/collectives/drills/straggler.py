#: ranks = 4
#: recorder = on
import time
from datetime import timedelta

import torch
import torch.distributed as dist

dist.init_process_group("gloo", timeout=timedelta(seconds=2))
rank, gradient = dist.get_rank(), torch.ones(1024)

for step in range(1, 5):
    if rank == 2 and step == 4:
        time.sleep(6)  # fetching the next file of its dataset
    dist.all_reduce(gradient)
    if rank == 0:
        print(f"step {step} done")
