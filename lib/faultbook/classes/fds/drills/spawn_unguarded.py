import torch.multiprocessing as mp


def train(rank: int) -> None:
    print(f"rank {rank}: step 1 done")


mp.spawn(train, nprocs=1)
