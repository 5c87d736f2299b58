"""Run the CUDA tests and the speed benchmark on a GPU, within eight minutes, and write one file of results."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import torch

from .works import WORKS, measure

TEST_SECONDS = 220
ALL_SECONDS = 460
TESTS = ["tests/scripts/test_devices.py", "-q", "--tb=short", "-k", "gpu or cuda"]
# Each needs no simulator. The first shape is that of CleanRL's and LeanRL's ppo.py.
PARTS = {name: WORKS[name] for name in ("ppo-cartpole", "wide-cartpole", "ppo-pixels", "robot")}


def run_tests(root: Path) -> dict[str, object]:
    try:
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *TESTS], cwd=root, capture_output=True, timeout=TEST_SECONDS
        )
    except subprocess.TimeoutExpired as late:
        return {"passed": False, "output": f"Out of time. {(late.stdout or b'').decode()[-4000:]}"}
    return {"passed": done.returncode == 0, "output": done.stdout.decode()[-4000:]}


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
    for compile in (False, True):  # the compiled runs come last, because they may not all fit
        for name, work in PARTS.items():
            settings = work.settings | {"total_timesteps": work.steps, "device": args.device, "compile": compile}
            try:
                if (left := int(deadline - time.monotonic())) < 10:
                    raise ValueError("Out of time.")
                found: dict = measure("ours", work.script, settings, left)
            except ValueError as error:
                found = {"error": str(error) if time.monotonic() < deadline - 10 else "Out of time."}
            results[f"{name}, compiled" if compile else name] = found
            args.out.write_text(json.dumps(results, indent=2))
    print(f"Wrote {args.out}")
    return int(not results["tests"]["passed"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
