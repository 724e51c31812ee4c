#: shm_size = 64M
import torch
from torch.utils.data import DataLoader, TensorDataset

images = TensorDataset(torch.zeros(3, 224, 224).expand(256, -1, -1, -1))
loader = DataLoader(images, batch_size=128, num_workers=2, multiprocessing_context="fork")

for step, (batch,) in enumerate(loader, 1):
    print(f"step {step}: {batch.numel() * 4 >> 20} MiB of images")
