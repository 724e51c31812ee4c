#: ranks = 1
#: network = private
#: WORLD_SIZE = 2
from datetime import timedelta

import torch.distributed as dist

dist.init_process_group("gloo", timeout=timedelta(seconds=3))
dist.barrier()
print(f"rank {dist.get_rank()}: joined")
