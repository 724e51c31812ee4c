import logging
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
os.environ["NCCL_HOSTID"] = f"h{rank}"
dev = torch.device("cuda", 0)
torch.cuda.set_device(dev)
dist.init_process_group("nccl", timeout=timedelta(seconds=20))
torch.manual_seed(rank)

logging.basicConfig(level=logging.INFO, format=f"[%(asctime)s][tp{rank % 2} dp{rank // 2}] %(message)s")
log = logging.getLogger("train")

t = timedelta(seconds=20)
tp = [dist.new_group(r, timeout=t) for r in ([0, 1], [2, 3])][rank // 2]
dp = [dist.new_group(r, timeout=t) for r in ([0, 2], [1, 3])][rank % 2]
w = torch.randn(128, 128, device=dev) * 0.05
for step in range(6):
    while not os.path.exists(f"shards/{step * world + rank}.done"):
        time.sleep(0.5)
    x = torch.randn(64, 128, device=dev)
    out = x @ w
    dist.all_reduce(out, group=tp)
    grad = x.T @ out / len(x)
    dist.all_reduce(grad, group=dp)
    w -= 0.02 * grad
    log.info("step %d loss %.4f", step, out.pow(2).mean().item())
dist.barrier()
dist.destroy_process_group()
