#: ulimit_data = 256M
import torch

model, total = torch.nn.Linear(1024, 1), torch.zeros(())
for step in range(1, 21):
    batch = torch.ones(8192, 1024)  # 32 MiB
    total += model(batch).mean()
    if step % 4 == 0:
        print(f"validation step {step} done")
