#: ranks = 2
#: gpus = 1
import os

import torch

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
print(f"rank {local_rank}: sum {torch.ones(8, device='cuda').sum().item():.0f}")
