"""Running a function in another process, or on two CPU ranks.

Each process is new, so no state passes from one test to the next. It starts quickly because it is forked from a server
that has imported ``tests.helpers.preload``.
"""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed import TCPStore

from tests.helpers import ROOT

_HOST = "127.0.0.1"
_TIMEOUT = timedelta(seconds=60)
_STRATEGIES = {
    "ddp": lambda: DDPStrategy(timeout=_TIMEOUT),
    "fsdp2": lambda: ModelParallelStrategy(2, 1, save_distributed_checkpoint=False, timeout=_TIMEOUT),
    "fsdp2 with sharded checkpoints": lambda: ModelParallelStrategy(2, 1, timeout=_TIMEOUT),
    "tensor parallel": lambda: ModelParallelStrategy(1, 2, timeout=_TIMEOUT),
}


def cpu_options(devices, strategy="ddp"):
    """Return a Trainer's arguments for one CPU process, or for two under the named strategy."""
    options = {"accelerator": "cpu", "devices": devices}
    if devices > 1:
        options["strategy"] = _STRATEGIES[strategy]()
    return options


def start_fork_server():
    """Start the fork server unless it is running. Call this before Lightning uses the ``forkserver`` start method."""
    # The imports start CUDA where there is a GPU, and a forked process could not use it then.
    if torch.cuda.is_available():
        return
    multiprocessing.set_forkserver_preload(["tests.helpers.preload"])
    # The server finds `tests` only in its working folder, and is silent if it does not.
    with contextlib.chdir(ROOT):
        multiprocessing.forkserver.ensure_running()


def start_process(function, *args):
    """Start ``function(*args)`` in a process that may start others, and return the process."""
    process = _context().Process(target=function, args=args)
    process.start()
    return process


def in_new_process(function, *args):
    """Return ``function(*args)``, run in a new process, or raise what it raises."""
    with ProcessPoolExecutor(1, mp_context=_context()) as pool:
        return pool.submit(function, *args).result()


def exit_code(process, seconds=120):
    """Wait for a process to end, and return its exit code. Kill it and raise if it takes too long."""
    process.join(seconds)
    if process.is_alive():
        process.kill()
        raise TimeoutError(f"The process has not ended in {seconds} seconds.")
    return process.exitcode


def on_two_ranks(function, *args):
    """Run ``function(*args)`` on two ranks, and raise what either of them raises."""
    store = _rendezvous_store()
    with ProcessPoolExecutor(2, mp_context=_context(), max_tasks_per_child=1) as pool:
        futures = [pool.submit(_run_as_rank, rank, store.port, function, args) for rank in range(2)]
        for future in futures:
            future.result()


def exit_codes_on_two_ranks(function, *args):
    """Run ``function(*args)`` on two ranks that may exit or be killed, and return their exit codes."""
    store = _rendezvous_store()
    processes = [start_process(_run_as_rank, rank, store.port, function, args) for rank in range(2)]
    return [exit_code(process) for process in processes]


def _context():
    start_fork_server()
    return multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")


def _rendezvous_store():
    """Open the store at which the ranks meet, as torchrun does.

    If rank 0 opened it, rank 1 would often come first and sleep for half a second before its next try.
    """
    return TCPStore(_HOST, 0, is_master=True, wait_for_workers=False)


def _run_as_rank(rank, port, function, args):
    os.environ.update(
        LOCAL_RANK=str(rank),
        WORLD_SIZE="2",
        MASTER_ADDR=_HOST,
        MASTER_PORT=str(port),
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
    torch.set_num_threads(1)
    function(*args)
