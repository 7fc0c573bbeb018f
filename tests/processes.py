"""Running a function on two CPU ranks, in processes forked from a server that has done the imports once."""

import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor

import torch

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.tiny", "lightning_lora.cli"])


def _as_rank(rank, port, function, args):
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    function(*args)


def on_two_ranks(function, *args):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with ProcessPoolExecutor(2, mp_context=_CONTEXT, max_tasks_per_child=1) as pool:
        for future in [pool.submit(_as_rank, rank, port, function, args) for rank in range(2)]:
            future.result()
