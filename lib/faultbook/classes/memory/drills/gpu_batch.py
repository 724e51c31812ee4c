#: gpus = 1
import torch

torch.cuda.set_per_process_memory_fraction((256 << 20) / torch.cuda.get_device_properties(0).total_memory)

samples, batch_size = 512, 512
for start in range(0, samples, batch_size):
    activations = torch.ones(batch_size, 256, 1024, device="cuda")  # 1 MiB a sample
    print(f"{start + batch_size} samples done, mean {activations.mean().item():.1f}")
