"""Starts the ranks of a watched job by forking a process that has imported torch, so a restart takes no seconds.

`zygote.py SOCKET` serves. `zygote.py SOCKET RANKS SCRIPT...` is the job's command, and stands in for a launcher.
"""

import contextlib
import json
import os
import select
import signal
import socket
import sys


def ask(path, ranks, *words):
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(path)
        socket.send_fds(line, [b"."], [1, 2])
        line.sendall(json.dumps([int(ranks), words, os.getcwd(), dict(os.environ)]).encode() + b"\n")
        sys.exit(int(line.recv(100) or 1))


def serve(path):
    """Only a rank returns."""
    import torch._dynamo
    import torch.distributed.checkpoint  # noqa: F401

    import samebits

    samebits.Checkpointer, samebits.InvariantDataParallel  # noqa: B018
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)
        server.listen()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        print(flush=True)
        while server in select.select([server, 0], [], [])[0]:
            line = server.accept()[0]
            if not os.fork():
                return launch(line)
            line.close()
    os._exit(0)


def launch(line):
    import runpy

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, descriptor in enumerate(socket.recv_fds(line, 1, 2)[1], 1):
        os.dup2(descriptor, number)
    with line.makefile() as request:
        size, words, folder, environment = json.loads(request.readline())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment, WORLD_SIZE=str(size), INIT=f"file://{folder}/.init-{os.urandom(4).hex()}")
    if "SAMEBITS_BOOT" in environment:
        runpy.run_path(environment["SAMEBITS_BOOT"])
    ranks, status = set(), 0
    for rank in range(size):
        if not (pid := os.fork()):
            line.close()
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            return words
        ranks.add(pid)
    while ranks and not select.select([line], [], [], 0.01)[0]:
        pid, ended = os.waitpid(-1, os.WNOHANG)
        ranks.discard(pid)
        if pid and ended and not status:
            status = 1 if size > 1 else os.waitstatus_to_exitcode(ended) % 256
            for other in ranks:
                os.kill(other, signal.SIGTERM)
    for pid in ranks:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    with contextlib.suppress(OSError):
        line.send(str(status).encode())
    os._exit(0)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        ask(*sys.argv[1:])
    sys.argv[:] = serve(sys.argv[1])
    __import__("runpy").run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
