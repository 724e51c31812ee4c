#: ranks = 2
#: object_store = blob
import os

import numpy as np
import torch.distributed as dist

dist.init_process_group("gloo")  # two nodes with one rank each
path = "blob/indices.npy"

if os.environ["LOCAL_RANK"] == "0":
    indices = np.memmap(path, dtype=np.uint32, mode="w+", shape=4096)
    indices[:] = np.arange(4096)
    indices.flush()
    del indices
dist.barrier()
print(f"rank {dist.get_rank()}: last index {np.fromfile(path, dtype=np.uint32)[-1]}")
