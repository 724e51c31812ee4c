#: ranks = 2
#: GLOO_SOCKET_IFNAME = ens785f1
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
print(f"rank {dist.get_rank()}: joined")
