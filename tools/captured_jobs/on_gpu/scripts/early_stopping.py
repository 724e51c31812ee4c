import logging
import os
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
os.environ["NCCL_HOSTID"] = f"h{rank}"
dev = torch.device("cuda", 0)
torch.cuda.set_device(dev)
dist.init_process_group("nccl", timeout=timedelta(seconds=20))
torch.manual_seed(rank)

logging.basicConfig(level=logging.INFO, format="%(asctime)s | %(message)s")
log = logging.getLogger("train")

net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10)).to(dev)
model = DDP(net)
opt = torch.optim.AdamW(model.parameters(), lr=2e-3)


def get_batch(n=32):
    x = torch.randn(n, 64, device=dev)
    return x, x[:, :10].argmax(1)


def update(x, y):
    opt.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    opt.step()
    return loss.item()


vx, vy = get_batch(768)
vy[256:512] = (vy[256:512] + 1) % 10  # so rank 1 stops improving
vx, vy = vx.chunk(world)[rank], vy.chunk(world)[rank]
best, bad = float("inf"), 0
for epoch in range(8):
    loss = sum(update(*get_batch(128)) for _ in range(8)) / 8
    with torch.no_grad():
        val = F.cross_entropy(net(vx), vy).item()
    if rank == 0:
        log.info("epoch %02d | train %.3f | valid %.3f", epoch, loss, val)
    best, bad = (val, 0) if val < best else (best, bad + 1)
    if bad >= 2:
        break
dist.destroy_process_group()
