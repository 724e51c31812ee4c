"""A small job to which things happen: each argument names one."""

import atexit
import logging
import os
import signal
import sys
import threading
import time
import traceback

import torch
import torch.distributed as dist

EVENTS, RANK = sys.argv[1:], int(os.environ.get("RANK", 0))
logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")


def allocate():
    return torch.empty(1 << 46)


def read_sample():
    raise OSError("image file is damaged")


def upload_metrics():
    raise ConnectionError("the metrics server went away")


def cleanup():
    os.rmdir("scratch")


def main():
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    logging.info("Reading the configuration from config.yaml")
    logging.info("The model has 72 parameters")
    while "retries" in EVENTS:
        logging.warning("The licence server does not answer. Retrying in 1 s")
        time.sleep(1)
    if "at_exit" in EVENTS:
        atexit.register(cleanup)
    for step in range(130 if "caught" in EVENTS else 12):
        if "caught" in EVENTS and step < 120 and RANK == 0:
            try:
                read_sample()
            except OSError:
                traceback.print_exc()
        if "thread" in EVENTS and step == 3:
            threading.Thread(target=upload_metrics).start()
        if step == (125 if "caught" in EVENTS else 8):
            if "key_error" in EVENTS and int(os.environ.get("WORLD_SIZE", 1)) - 1 == RANK:
                raise KeyError("labels")
            if "gives_up" in EVENTS and RANK == 1:
                logging.warning("falling back to the second mirror")
                raise RuntimeError("the fetch failed after attempt 5 of 5")
            if "all_fail" in EVENTS:
                allocate()
            if "vanishes" in EVENTS:
                os._exit(0)
            for name in {"SIGHUP", "SIGINT"}.intersection(EVENTS):
                os.kill(os.getppid(), getattr(signal, name))
                time.sleep(60)
        if dist.is_initialized():
            dist.all_reduce(torch.ones(1))
        time.sleep(0.01)
        if RANK == 0:
            print(f"global_step={step} train_loss={1 / (step + 1):.3f}", flush=True)
    logging.info("Training completed")


main()
