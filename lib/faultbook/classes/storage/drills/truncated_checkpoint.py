import os
import resource
import signal

import torch

model = torch.nn.Linear(1024, 1024)


def save() -> None:
    torch.save(model.state_dict(), "last.pt")


save()
if os.fork() == 0:  # the previous run: the kernel ends it 1 MiB into its next save
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    save()
os.wait()

model.load_state_dict(torch.load("last.pt"))
print("resumed from last.pt")
