#: open_files = 128
import torch
from torch.utils.data import DataLoader, TensorDataset

samples = TensorDataset(torch.arange(800))
loader = DataLoader(samples, batch_size=4, num_workers=1, multiprocessing_context="fork")

labels = []
for (batch,) in loader:
    labels.append(batch)
print(f"evaluated {len(torch.cat(labels))} samples")
