"""A small job on a GPU that does what its arguments say, in order: `train.py join ddp train:5 1@sleep:600 train:5`.

Each argument names a method of Job or a function of faults.py, and what follows its colon is passed to it. `1@ACT` is
for rank 1 alone, and `0%ACT` for torchrun's first attempt.

NCCL refuses two ranks on one GPU of one host. So each rank claims a host of its own, and they talk over loopback.
"""

import os
import re
import sys
import time
import traceback
from datetime import timedelta

import faults
import torch
import torch.distributed as dist
from torch import nn

ACT = re.compile(r"(?:(\d)%)?(?:(\d)@)?(\w+)(?::(.*))?")
WORDS = 1000


class Job:
    def __init__(self):
        self.rank, self.step = int(os.environ.get("RANK", 0)), 0
        self.model = nn.Sequential(nn.Embedding(WORDS, 64), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, WORDS))
        self.optimizer = None

    def perform(self, act):
        attempt, only, name, argument = ACT.fullmatch(act).groups()
        if only in (None, str(self.rank)) and attempt in (None, os.environ.get("TORCHELASTIC_RESTART_COUNT")):
            function = getattr(self, name, None) or getattr(faults, name)
            function(*[argument] if argument else [])

    def catch(self, act):
        try:
            self.perform(act)
        except RuntimeError:
            traceback.print_exc()
            print("Skipping the batch")

    def join(self, timeout_s=25, **options):
        os.environ.setdefault("NCCL_HOSTID", f"host{self.rank}")
        torch.cuda.set_device(0)
        dist.init_process_group("nccl", timeout=timedelta(seconds=int(timeout_s)), **options)

    def join_eagerly(self, timeout_s=25):
        self.join(timeout_s, device_id=torch.device("cuda:0"))

    def ddp(self):
        self.model = nn.parallel.DistributedDataParallel(self.model.cuda(), device_ids=[0])

    def fsdp(self):
        from torch.distributed.fsdp import fully_shard

        self.model = fully_shard(self.model.cuda())

    def another_layer(self):
        self.model.append(nn.Linear(WORDS, WORDS))

    def unused_layer(self):
        self.model[1].spare = nn.Linear(2, 2)

    def train(self, steps=1, token=0, label=0, scale=1.0):
        self.optimizer = self.optimizer or torch.optim.AdamW(self.model.cuda().parameters())
        for _ in range(int(steps)):
            tokens, labels = torch.randint(WORDS, (2, 32), device="cuda")
            tokens[0], labels[0] = token, label
            loss = nn.functional.cross_entropy(self.model(tokens), labels) * scale
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.step += 1
            value = loss.item()
            if self.rank == 0:
                print(f"step {self.step} loss {value:.4f}")

    def slowly(self, seconds):
        for _ in range(60):
            time.sleep(float(seconds))
            self.train()

    def bad_token(self):
        self.train(token=WORDS)

    def bad_label(self):
        self.train(label=WORDS)

    def nan_batch(self):
        self.train(scale=float("nan"))

    def save(self):
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        print("Saving the checkpoint")
        torch.save(get_model_state_dict(self.model, options=StateDictOptions(full_state_dict=True)), "model.pt")

    def leave(self):
        dist.destroy_process_group()

    def done(self):
        if self.rank == 0:
            print("Training finished")


if __name__ == "__main__":
    job = Job()
    for argument in sys.argv[1:]:
        job.perform(argument)
