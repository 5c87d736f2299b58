"""Run the CUDA tests and the speed benchmark on a GPU, within eight minutes, and write one file of results."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from .works import WORKS, measure

TEST_SECONDS = 220
ALL_SECONDS = 460
TESTS = ["tests/scripts/test_devices.py", "tests/scripts/editing/test_compile.py", "-k", "on_a_gpu or gpu_ or cuda"]
MOST_PROCESSES = 8  # each takes its own share of the GPU's memory
# The first has the settings of CleanRL's and LeanRL's ppo.py, and the second those of their MuJoCo script.
PARTS = ["ppo-cartpole", "ppo-cheetah", "wide-cartpole", "ppo-pixels", "robot"]


def pytest(root: Path, words: list[str]) -> tuple[bool, str]:
    """Whether it passed, and what it printed."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *words]
    try:
        done = subprocess.run(command, cwd=root, capture_output=True, timeout=TEST_SECONDS)
    except subprocess.TimeoutExpired as late:
        return False, f"Out of time. {(late.stdout or b'').decode()}"
    return done.returncode == 0, done.stdout.decode()


def run_tests(root: Path) -> dict[str, object]:
    """Side by side, with no plug-in, as the machine may have only pytest."""
    is_found, listing = pytest(root, ["--collect-only", *TESTS])
    if not is_found:
        return {"passed": False, "output": listing[-4000:]}
    names = [line for line in listing.splitlines() if "::" in line]
    count = min(MOST_PROCESSES, os.cpu_count() or 1, len(names))
    with ThreadPoolExecutor(count) as pool:
        outcomes = list(pool.map(partial(pytest, root), [names[i::count] for i in range(count)]))
    return {"passed": all(passed for passed, _ in outcomes), "output": [output[-4000:] for _, output in outcomes]}


def plan() -> list[tuple[str, str]]:
    """Each part and side to time. The compiled ones come last, because they may not all fit."""
    parts = [name for name in PARTS if "cheetah" not in name or importlib.util.find_spec("mujoco")]
    peers = [("robot", "rsl-rl")] if importlib.util.find_spec("rsl_rl") else []
    return [*((name, "ours") for name in parts), *peers, *((name, "compiled") for name in parts)]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("benchmark.speed.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help="give cpu for a rehearsal, in which the CUDA tests skip")
    parser.add_argument("--out", type=Path, default=Path("gpu-results.json"))
    args = parser.parse_args(argv)
    deadline = time.monotonic() + ALL_SECONDS
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error("there is no GPU here. To rehearse, run `make gpu DEVICE=cpu`.")
    machine = "cpu" if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    results: dict = {"device": machine, "torch": torch.__version__, "tests": run_tests(Path(__file__).parents[2])}
    for name, side in plan():
        work = WORKS[name]
        settings = work.settings | {"total_timesteps": work.steps, "device": args.device, "compile": side == "compiled"}
        seconds_left = int(deadline - time.monotonic())
        found: dict = {"error": "Out of time."}
        try:
            if seconds_left >= 10:
                found = measure(side, work.script, settings, seconds_left)
        except ValueError as error:
            if time.monotonic() < deadline - 10:
                found = {"error": str(error)}
        results[f"{name}, {side}"] = found
        args.out.write_text(json.dumps(results, indent=2))
    print(f"Wrote {args.out}")
    return int(not results["tests"]["passed"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
