"""Run a command for at most some seconds, and print its peak memory in MiB.

A child's peak starts at its parent's size. So the parent must be a small process such as this, and not the benchmark.
"""

import resource
import subprocess
import sys

if __name__ == "__main__":
    seconds, *command = sys.argv[1:]
    status = subprocess.call(command, stdout=sys.stderr, timeout=int(seconds) or None)
    print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
    sys.exit(status)
