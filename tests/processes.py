"""Real multi-process jobs for tests: gloo ranks on loopback, and torchrun."""

import contextlib
import datetime
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class RankTraceback(Exception):
    """The traceback of a failed rank, shown as the cause of its re-raised error."""


def run_ranks(world_size, function, *args, timeout=120):
    """Call `function(*args)` on each rank of a new gloo group, and return the results in rank order.

    `function` must be defined at the top of a module, and finds its rank with `dist.get_rank()`. The
    first failure is raised again here, and a job that outlasts `timeout` seconds is a `TimeoutError`.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["numpy", "pytest", "torch", "torch.distributed"])
    payload = pickle.dumps((function, args))  # Plain pickle: tensors are copied, not shared.
    settings = (dict(os.environ), multiprocessing.get_start_method(), timeout)
    processes, waiting, results = [], {}, [None] * world_size
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(world_size):
                receiver, sender = context.Pipe(duplex=False)
                process = context.Process(
                    target=_rank, args=(rank, world_size, f"{folder}/store", payload, sender, *settings)
                )
                process.start()
                sender.close()
                processes.append(process)
                waiting[receiver] = rank
            deadline = time.monotonic() + timeout
            while waiting:
                ready = multiprocessing.connection.wait(list(waiting), deadline - time.monotonic())
                if not ready:
                    raise TimeoutError(f"ranks {sorted(waiting.values())} still ran after {timeout} s")
                rank = waiting.pop(ready[0])
                results[rank] = _receive(ready[0], rank, processes[rank])
            for process in processes:
                process.join(10)
        finally:
            for process in processes:
                process.kill()
                process.join()
    return results


def torchrun(world_size, *argv, cwd=None, env=None, check=True, timeout=240):
    """Run `torchrun --nproc-per-node world_size *argv`, and return the `CompletedProcess`, as text.

    `env` is added to this process's environment.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world_size}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", *map(str, argv)]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    added = {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1", "PYTHONPATH": path, **(env or {})}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=cwd, env={**os.environ, **added}, **pipes) as job:
        try:
            stdout, stderr = job.communicate(timeout=timeout)
        except BaseException:
            job.send_signal(signal.SIGTERM)  # torchrun passes this on to its ranks; a kill would orphan them.
            raise
    if check and job.returncode:
        raise AssertionError(f"torchrun exited with {job.returncode}\n{stdout}\n{stderr}")
    return subprocess.CompletedProcess(command, job.returncode, stdout, stderr)


def _rank(rank, world_size, store, payload, sender, environment, start_method, timeout):
    import torch
    import torch.distributed as dist

    # A forkserver's child would otherwise keep the server's old environment, and its start method.
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME=LOOPBACK)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    multiprocessing.set_start_method(start_method, force=True)
    torch.set_num_threads(1)
    try:
        function, args = pickle.loads(payload)
        dist.init_process_group(
            "gloo",
            init_method=f"file://{store}",
            rank=rank,
            world_size=world_size,
            timeout=datetime.timedelta(seconds=timeout),
        )
        dist.barrier()  # A rank that left at once could break the others' connecting.
        sender.send_bytes(pickle.dumps((function(*args), None)))
    except BaseException as error:
        trace = traceback.format_exc()
        try:
            failure = pickle.loads(pickle.dumps(error))
        except Exception:
            failure = AssertionError(repr(error))
        sender.send_bytes(pickle.dumps((failure, trace)))
        time.sleep(timeout)  # Until killed, so that the peers' broken connections cannot hide this error.
    with contextlib.suppress(Exception):  # The function may have destroyed the group itself.
        dist.destroy_process_group()


def _receive(receiver, rank, process):
    try:
        with receiver:
            result, trace = pickle.loads(receiver.recv_bytes())
    except EOFError:
        process.join()
        raise ChildProcessError(f"rank {rank} died with exit code {process.exitcode}") from None
    if trace is not None:
        raise result from RankTraceback(f"on rank {rank}:\n{trace}")
    return result
