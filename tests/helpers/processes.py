"""Running a function on two CPU ranks, in processes forked from a server that has done the imports once."""

import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor

import torch

# Those imports start CUDA where there is a GPU, and a forked process could not use it then.
_CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
_CONTEXT.set_forkserver_preload([] if torch.cuda.is_available() else ["tests.helpers.warm"])


def _as_rank(rank, port, function, args):
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    function(*args)


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_two_ranks(function, *args):
    port = _free_port()
    with ProcessPoolExecutor(2, mp_context=_CONTEXT, max_tasks_per_child=1) as pool:
        for future in [pool.submit(_as_rank, rank, port, function, args) for rank in range(2)]:
            future.result()


def started(function, *args):
    """A process of its own, which may start others."""
    process = _CONTEXT.Process(target=function, args=args)
    process.start()
    return process


def exit_code(process, seconds=120):
    process.join(seconds)
    if process.is_alive():
        process.kill()
        raise TimeoutError(f"The process has not ended in {seconds} seconds.")
    return process.exitcode


def started_ranks(function, *args):
    port = _free_port()
    return [started(_as_rank, rank, port, function, args) for rank in range(2)]
