import fcntl
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel as DDP


def worker(rank, world):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), MASTER_ADDR="localhost", MASTER_PORT="29500")
    os.environ["NCCL_HOSTID"] = f"h{rank}"
    dev = torch.device("cuda", 0)
    torch.cuda.set_device(dev)
    dist.init_process_group("nccl", timeout=timedelta(seconds=20))
    torch.manual_seed(rank)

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

    for epoch in range(1, 4):
        for i in range(10):
            loss = update(*get_batch())
            if i % 5 == 0:
                print(f"Train Epoch: {epoch} [{i * 32}/320 ({i * 10}%)]\tLoss: {loss:.6f}")
        if rank == 0:
            torch.save(net.state_dict(), "model.pt")
            time.sleep(1.5)  # let the file server settle
        with open("results.csv", "a") as f:
            fcntl.flock(f, fcntl.LOCK_EX)
            mean = torch.tensor(loss / world, device=dev)
            dist.all_reduce(mean)
            f.write(f"{epoch},{rank},{loss},{mean.item()}\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(worker, args=(2,), nprocs=2)
