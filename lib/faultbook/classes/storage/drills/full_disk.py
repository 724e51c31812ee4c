#: checkpoints_size = 12M
from pathlib import Path

import torch

model, folder = torch.nn.Linear(1024, 1024), Path("checkpoints")
for epoch in range(1, 6):
    torch.save(model.state_dict(), folder / f"epoch-{epoch}.pt")
    print(f"epoch {epoch} saved")
