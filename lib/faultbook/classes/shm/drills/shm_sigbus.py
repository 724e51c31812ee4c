#: ranks = 4
#: shm_size = 64M
import torch
import torch.distributed as dist

dist.init_process_group("gloo")

# As NCCL up to 2.18 does for each link between GPUs: map a segment without reserving it, then zero it.
links = [f"/dev/shm/link-{dist.get_rank()}-{channel}" for channel in range(2)]
segments = [torch.from_file(link, shared=True, size=9_637_888, dtype=torch.uint8) for link in links]
dist.barrier()
for segment in segments:
    segment.zero_()

batch = torch.ones(64, 1024)
dist.all_reduce(batch)
print(f"rank {dist.get_rank()}: step 1 done")
