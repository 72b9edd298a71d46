"""Real ranks on loopback, with the environment that torchrun gives them."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import dcasefast

_FOLDERS = Path(dcasefast.__file__).parents[1], Path(__file__).parents[2], os.environ.get("PYTHONPATH")
_SEARCH_PATH = os.pathsep.join(map(str, filter(None, _FOLDERS)))
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "NCCL_SOCKET_IFNAME": "lo"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def environment(rank, count, port):
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    settings = numbers | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
    return LOOPBACK | {name: str(value) for name, value in settings.items()}


def _start(arguments, settings):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": _SEARCH_PATH} | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def _finish(process):
    output, errors = process.communicate(timeout=120)
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def run_ranks(count, *arguments):
    """Runs `python arguments...` as each of `count` ranks. No launcher ends the others when one dies."""
    port = free_port()
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(count):
            processes.append(stack.enter_context(_start(arguments, environment(rank, count, port))))
            stack.callback(processes[-1].kill)
        return [_finish(process) for process in processes]


def torchrun(count, *arguments):
    """Runs `torchrun arguments...`, which costs one more import of torch."""
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", count, "--monitor-interval", 0.05]
    rendezvous = ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port", free_port()]
    with _start([*launcher, *rendezvous, *arguments], LOOPBACK) as process:
        try:
            return _finish(process)
        finally:
            process.terminate()
