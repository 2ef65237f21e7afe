"""Starts real workers with torchrun, on the loopback."""

import os
import subprocess
import sys
from pathlib import Path

LAUNCHER = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")


def torchrun(count, *arguments, restarts=0):
    options = [f"--nproc-per-node={count}", f"--max-restarts={restarts}"]
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    own = {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, *LAUNCHER, *options, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | own, **pipes) as process:
        try:
            printed = process.communicate(timeout=300)
        finally:
            # Killing it would leave its workers behind.
            process.terminate()
    return subprocess.CompletedProcess(command, process.returncode, *printed)
