#: ranks = 4
#: recorder = on
from datetime import timedelta

import torch
import torch.distributed as dist

dist.init_process_group("gloo", timeout=timedelta(seconds=2))
rank, shard = dist.get_rank(), torch.ones(1024)


def save_model() -> None:
    shards = [torch.empty_like(shard) for _ in range(dist.get_world_size())]
    dist.all_gather(shards, shard)
    if rank == 0:
        torch.save(torch.cat(shards), "model.pt")


for _ in range(3):
    dist.all_reduce(shard)
print(f"rank {rank}: training done")
if rank == 0:
    save_model()
dist.barrier()
