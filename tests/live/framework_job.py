"""`framework_job.py FRAMEWORK FLAG` trains in silence. Once the file FLAG exists, rank 0 communicates alone."""

import os
import sys
import time

import torch

FRAMEWORK, FLAG = sys.argv[1:]


def goes_wrong(rank, step):
    time.sleep(0.02)
    if step == 1:
        print("training", flush=True)
    return rank == 0 and os.path.exists(FLAG)


def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(torch.nn.Linear(8, 1))
    for step in range(10**6):
        loss = model(torch.ones(8)).sum()
        if goes_wrong(accelerator.process_index, step):
            accelerator.wait_for_everyone()  # alone
        accelerator.backward(loss)


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)

        def training_step(self, batch, step):
            if goes_wrong(self.global_rank, step):
                self.log("only_here", 1.0, sync_dist=True)  # alone
            return self.layer(torch.ones(8)).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(range(10**6)))


{"accelerate": with_accelerate, "lightning": with_lightning}[FRAMEWORK]()
