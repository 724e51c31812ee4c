"""A small DDP job on Gloo: `training_job.py STEPS [FAULT=RANK ...]`, where a fault is slow, leak, nan or stuck."""

import os
import sys
import threading
import time

import torch
import torch.distributed as dist

STEPS = int(sys.argv[1])
FAULTS = {fault for fault, _, rank in (word.partition("=") for word in sys.argv[2:]) if rank == os.environ["RANK"]}


def fetch_shard():
    threading.Event().wait()  # stuck


def augment():
    time.sleep(0.25)  # slow


class Shards(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        if "stuck" in FAULTS and index == STEPS - 1:
            fetch_shard()
        return torch.full([8], float("nan") if "nan" in FAULTS and index == STEPS - 5 else 1.0)


def main():
    torch.set_num_threads(1)
    torch.manual_seed(1)
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    kept, began = [], time.monotonic()
    for step, batch in enumerate(torch.utils.data.DataLoader(Shards(), num_workers=1)):
        time.sleep(0.05)
        if "slow" in FAULTS:
            augment()
        if "leak" in FAULTS or step < 4:  # every rank has a warm-up
            kept.append(torch.ones(2 << 20))
        loss = model(batch).square().mean()
        loss.backward()  # waits
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.002 * weight.grad
                weight.grad = None
        seconds, began = time.monotonic() - began, time.monotonic()
        os.write(1, f"[rank{dist.get_rank()}] step {step} loss {loss.item():.4f} step_time {seconds:.3f}\n".encode())
    dist.destroy_process_group()


main()
