"""Runs Python in other processes, from the root of the checkout."""

import os
import subprocess
import sys
from pathlib import Path


def run_python(*arguments, succeed=True, **environment):
    command, root = [sys.executable, *map(str, arguments)], Path(__file__).parents[2]
    result = subprocess.run(
        command, cwd=root, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert (result.returncode == 0) == succeed, result.stdout + result.stderr
    return result


def torchrun(processes, *arguments, **environment):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"
    return run_python(*launcher, *arguments, **environment)
