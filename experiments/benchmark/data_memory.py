"""Peak memory and time of two SFT steps, by the size of the data set, on the first start and on a restart.

python experiments/benchmark/data_memory.py MODEL --megabytes 200 2000 --format jsonl
"""

import argparse
import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROW_BYTES = 50_000


def write_data(path: Path, megabytes: int) -> None:
    """Long replies of random words: as rows, or for .txt as one document."""
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=4)) for _ in range(5000)]
    with path.open("w") as file:
        for number in range(megabytes * 10**6 // ROW_BYTES):
            text = " ".join(draw.choices(words, k=ROW_BYTES // 5))
            row = json.dumps({"prompt": f"Question {number}", "response": text})
            opening = "," if number else "["
            file.write({".txt": text, ".jsonl": row, ".json": opening + row}[path.suffix] + "\n")
        file.write("]" if path.suffix == ".json" else "")


def measure(model: str, data: Path, steps: int) -> str:
    settings = {"student.model": model, "data.path": data, "steps": steps, "batch.prompts": 2, "data.max_tokens": 256}
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    command = [sys.executable, "-m", "opd_jax", "train", "--config=sft", f"--workdir={data.parent / 'run'}", *flags]
    start = time.monotonic()
    process = subprocess.Popen(command, env=os.environ | {"XDG_CACHE_HOME": str(data.parent / "cache")})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("Training failed.")
    return f"{usage.ru_maxrss * 1024 / 1e6:.0f} MB in {time.monotonic() - start:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--format", choices=["jsonl", "json", "txt"], default="jsonl")
    arguments = parser.parse_args()
    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, f"data.{arguments.format}")
            write_data(data, megabytes)
            first, again = (measure(arguments.model, data, steps) for steps in (2, 4))
            print(f"{megabytes} MB of {arguments.format}: first start {first}, restart {again}", flush=True)


if __name__ == "__main__":
    main()
