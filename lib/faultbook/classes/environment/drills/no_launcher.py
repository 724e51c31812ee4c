import os

import torch.distributed as dist

local_rank = int(os.environ["LOCAL_RANK"])
dist.init_process_group("gloo")
dist.barrier()
print(f"local rank {local_rank}: joined")
