#: ranks = 2
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
labels = torch.tensor([0, 3, 7] if dist.get_rank() == 0 else [1, 2, 999])

counts = torch.bincount(labels)
dist.all_reduce(counts)
print(f"rank {dist.get_rank()}: {counts.sum()} labels in all")
