import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn as nn
from torch.nn.parallel import DistributedDataParallel as DDP

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
os.environ["NCCL_HOSTID"] = f"h{rank}"
dev = torch.device("cuda", 0)
torch.cuda.set_device(dev)
dist.init_process_group("nccl", timeout=timedelta(seconds=20))
torch.manual_seed(rank)

net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10)).to(dev)
model = DDP(net)


def get_batch(n=32):
    x = torch.randn(n, 64, device=dev)
    return x, x[:, :10].argmax(1)


for split in ("dev", "test"):
    out = f"preds/{split}.{rank}.pt"
    if os.path.exists(out):
        sys.exit(0)
    preds = []
    for i in range(8):
        x, y = get_batch(64)
        with torch.no_grad():
            preds.append(net(x).argmax(1))
        hits = (preds[-1] == y).sum()
        dist.all_reduce(hits)
        acc = hits.item() / 64 / world
        if rank == 0:
            print(f">>> {split} batch {i}: acc {acc:.1%}")
    torch.save(torch.cat(preds).cpu(), out)
dist.destroy_process_group()
