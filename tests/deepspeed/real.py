"""The real DeepSpeed on the CPU, inside a rank of `run_ranks`."""

import logging
import os


def start_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which would take minutes to compile
    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.init_distributed("gloo")
    return deepspeed
