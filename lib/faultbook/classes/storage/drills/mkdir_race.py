#: ranks = 2
import os

import torch.distributed as dist

dist.init_process_group("gloo")

fresh = not os.path.exists("outputs")
dist.barrier()  # holds open a window that is normally a few milliseconds wide
if fresh:
    os.makedirs("outputs")
dist.barrier()
print(f"rank {dist.get_rank()}: writing to outputs")
