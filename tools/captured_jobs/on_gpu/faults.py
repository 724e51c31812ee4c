"""What goes wrong on a GPU. Every error is CUDA's, NCCL's or torch's own."""

import multiprocessing
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

MIB, GIB = 1 << 20, 1 << 30
held = []


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


# ---- Ranks


def sleep(seconds):
    time.sleep(float(seconds))


def evaluate(seconds):
    from tqdm import trange

    for _ in trange(int(seconds) // 2, desc="Evaluating"):
        time.sleep(2)


def die(name):
    os.kill(os.getpid(), signal.Signals[f"SIG{name}"])


def quit(status=0):
    sys.exit(int(status))


def key_error():
    return {"input_ids": 1}["labels"]


def barrier():
    dist.barrier()


def reduce(count=1024):
    values = ones(int(count))
    dist.all_reduce(values)
    return values.sum().item()


def gather():
    values = ones(1024 * dist.get_world_size())
    dist.all_gather_into_tensor(values, ones(1024))
    return values.sum().item()


def gather_objects():
    dist.all_gather_object([None] * dist.get_world_size(), {"accuracy": 0.5})


def reduce_on_cpu():
    dist.all_reduce(torch.ones(8))


def send(peer):
    dist.send(ones(16 * MIB), int(peer))
    torch.cuda.synchronize()


def receive(peer):
    dist.recv(ones(16 * MIB), int(peer))
    torch.cuda.synchronize()


def make_groups():
    held.extend(dist.new_group(timeout=timedelta(seconds=25)) for _ in range(2))
    reduce_in(0)
    reduce_in(1)


def reduce_in(group):
    values = ones(1024)
    dist.all_reduce(values, group=held[int(group)])
    return values.sum().item()


def dump():
    with open(f"logs/rank_{dist.get_rank()}", "wb") as file:
        file.write(torch._C._distributed_c10d._dump_nccl_trace())


def one_host():
    os.environ["NCCL_HOSTID"] = "host0"


def local_device():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


# ---- Memory


def cap(gib):
    torch.cuda.set_per_process_memory_fraction(float(gib) * GIB / torch.cuda.get_device_properties(0).total_memory)


def activations(gib):
    return [allocate(GIB) for _ in range(int(gib))]


def attention_scores():
    keys = ones(16, 65536, 8)
    return keys @ keys.mT


def fill(spare_mib=0):
    ones(1)
    held.append(allocate((torch.cuda.mem_get_info()[0] - (int(spare_mib) + 2) * MIB) // (2 * MIB) * 2 * MIB))
    print("The cache is ready")


def fragment():
    """Half of each block is freed, and then no hole is large enough."""
    size = torch.cuda.mem_get_info()[0] // 10
    blocks = [allocate(size) for _ in range(9)]
    del blocks
    halves = [allocate(size // 2 - 4 * MIB) for _ in range(18)]
    del halves[::2]
    return allocate(2 * size)


def small_inputs():
    held.extend([ones(64, 64), nn.Conv2d(3, 8, 3).cuda(), ones(1, 3, 32, 32)])


def multiply():
    return held[0] @ held[0]


def convolve():
    return held[1](held[2])


# ---- Kernels


def nan_probabilities():
    return torch.multinomial(ones(4, 8) * float("nan"), 1).tolist()


def bad_address():
    import kernels

    kernels.read_at[(1,)](ones(1), 1 << 36)
    torch.cuda.synchronize()


def large_tiles():
    import kernels

    kernels.multiply_tiles[(1,)](*(ones(256, 4096, dtype=torch.half) for _ in range(3)), num_stages=8, num_warps=8)


def compile():
    return torch.compile(lambda values: values.sin() + 1)(ones(8))


def item_in_graph():
    values = ones(8)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        values.sum().item()


def flash_in_float32():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        nn.functional.scaled_dot_product_attention(*ones(3, 1, 2, 16, 64))


# ---- Devices


def batch_on_cpu():
    nn.Linear(8, 8).cuda()(torch.ones(8, 8))


def images_on_cpu():
    nn.Conv2d(3, 8, 3).cuda()(torch.ones(1, 3, 8, 8))


def to_numpy():
    return ones(8).numpy()


def scale_half_weights():
    model, scaler = nn.Linear(8, 1).cuda().half(), torch.amp.GradScaler()
    scaler.scale(model(ones(8, dtype=torch.half))).backward()
    scaler.step(torch.optim.SGD(model.parameters()))


def load_from_gpu():
    torch.load("model.pt")


def load_to_gpu(index):
    torch.load("model.pt", map_location=f"cuda:{index}")


def workers_use_gpu():
    next(iter(torch.utils.data.DataLoader(range(8), collate_fn=lambda batch: ones(len(batch)), num_workers=1)))


def pin_gpu_batches():
    next(iter(torch.utils.data.DataLoader(list(ones(8, 2)), pin_memory=True)))


def pool_uses_gpu():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(ones, [8])
