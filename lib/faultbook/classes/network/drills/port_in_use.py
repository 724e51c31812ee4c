#: ranks = 2
#: network = private
#: MASTER_PORT = 29500
import os
import socket

import torch.distributed as dist

if os.environ["RANK"] == "0":
    other_job = socket.create_server(("127.0.0.1", 29500))

dist.init_process_group("gloo")
dist.barrier()
print(f"rank {dist.get_rank()}: joined")
