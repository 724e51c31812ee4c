import torch
from torch._six import inf

print(f"largest gradient: {torch.ones(4).norm(inf)}")
