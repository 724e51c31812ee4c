#: ranks = 2
#: memory_limit = 256M
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")

files = range(8)
dataset = [torch.ones(5 << 20) for _ in files]  # 20 MiB each
for step in range(1, 4):
    time.sleep(0.3)
    dist.all_reduce(dataset[step].mean())
    print(f"rank {dist.get_rank()}: step {step} done")
