"""opd_jax and TRL on the same work: full fine-tuning on the exact reverse KL.

A machine's speed drifts, so the contenders take turns, each run in a process of its own.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from random_models import QWEN3_0_6B, QWEN3_8B, write_random_model, write_random_prompts
from rich.console import Console
from rich.table import Table

from opd_jax.config import Source
from opd_jax.data.conversations import read_prompts
from opd_jax.files import json_line, read_json, write_json

CONTENDERS = ("opd_jax", "gkd-float32", "distillation-float32", "gkd-bfloat16", "distillation-bfloat16")
PHASES = ("sample", "score", "update")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="random Qwen3-0.6B from random Qwen3-8B, 1,024 new tokens")
    gpu = parser.parse_known_args()[0].gpu
    random = "or a config.json, for random weights, which never stop before --new-tokens"
    parser.add_argument("--student", default=QWEN3_0_6B if gpu else "HuggingFaceTB/SmolLM2-135M-Instruct", help=random)
    parser.add_argument("--teacher", default=QWEN3_8B if gpu else "HuggingFaceTB/SmolLM2-360M-Instruct", help=random)
    parser.add_argument("--data", default="openai/gsm8k", help="prompts; random models get random ones")
    parser.add_argument("--prompts", type=int, default=16 if gpu else 4)
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--new-tokens", type=int, default=1024 if gpu else 128)
    parser.add_argument("--steps", type=int, default=2, help="in each run; the first is not counted as warm")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each contender")
    parser.add_argument("--trl-micro-batch", type=int, default=8 if gpu else 0, help="sequences; 0 is the whole batch")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS[::4] if gpu else CONTENDERS)
    parser.add_argument("--patience", type=float, default=900, help="seconds after which a contender is stopped")
    parser.add_argument("--out", type=Path, help="write the results here, as JSON")
    return parser.parse_args()


def prepare(arguments: argparse.Namespace, folder: Path) -> dict:
    """Writes the work that every contender gets."""
    work = vars(arguments) | {"out": None, "data": str(folder / "prompts.jsonl")}
    for role in ("student", "teacher"):
        if isinstance(work[role], dict) or work[role].endswith(".json"):
            config = work[role] if isinstance(work[role], dict) else read_json(Path(work[role]))
            work[role] = str(write_random_model(config, folder / role))
    count = arguments.prompts * arguments.steps
    if (folder / "student").exists():
        write_random_prompts(Path(work["data"]), count)
    else:
        source = Source(path=arguments.data, subset="main" * (arguments.data == "openai/gsm8k"), max_rows=count)
        Path(work["data"]).write_text("".join(json_line({"messages": item.messages}) for item in read_prompts(source)))
    return work


def run(name: str, work: dict, folder: Path) -> dict:
    script = Path(__file__).with_name("with_opd.py" if name == "opd_jax" else "with_trl.py")
    out = folder / f"{name}.json"
    try:
        status = subprocess.run(
            [sys.executable, script, json.dumps(work | {"name": name}), out], timeout=work["patience"]
        )
    except subprocess.TimeoutExpired:
        return {"failure": f"unfinished after {work['patience']:.0f} s"}
    if status.returncode:
        return {"failure": f"exit status {status.returncode}"}
    return read_json(out)


def take_turns(names: list[str], work: dict, folder: Path) -> dict[str, list[dict]]:
    """Every other round goes backwards, so that a steady drift favours none."""
    runs: dict[str, list[dict]] = {name: [] for name in names}
    for number in range(work["rounds"]):
        for name in reversed(names) if number % 2 else names:
            if not any("failure" in earlier for earlier in runs[name]):
                runs[name].append(run(name, work, folder))
    return runs


def summarise(runs: list[dict]) -> dict:
    """Means over all warm steps, and the greatest memory."""
    if "failure" in runs[-1]:
        return runs[-1]
    warm = [step for each in runs for step in each["steps"][1:]]
    means = {key: statistics.mean(step.get(key, 0) for step in warm) for key in warm[0]}
    means |= {key: statistics.mean(each[key] for each in runs) for key in runs[0] if key != "steps"}
    return means | {
        "peak_gb": max(each["peak_gb"] for each in runs),
        "tokens_per_second": means["tokens"] / means["step_seconds"],
        "each_step_seconds": [[step["step_seconds"] for step in each["steps"]] for each in runs],
    }


def show(results: dict[str, dict]) -> None:
    table = Table("", "s/step", "tokens/s", *(f"{phase} s" for phase in PHASES), "compiling s", "peak GB")
    keys = (
        "step_seconds",
        "tokens_per_second",
        *(f"{phase}_seconds" for phase in PHASES),
        "compile_seconds",
        "peak_gb",
    )
    for name, result in results.items():
        table.add_row(
            name, *([result["failure"]] if "failure" in result else [f"{result.get(key, 0):.1f}" for key in keys])
        )
    Console(width=120).print(table)
    if "matrix_flops" in (ours := results.get("opd_jax", {})):
        print(f"Ceilings measured here: {ours['matrix_flops'] / 1e9:,.0f} GFLOP/s, {ours['bandwidth'] / 1e9:,.0f} GB/s")
        for phase in PHASES:
            rate = ours[f"flops_{phase}"] / ours[f"{phase}_seconds"]
            print(f"  {phase}: {rate / ours['matrix_flops']:.0%} of the matrix ceiling")
        rate = ours["decode_bytes"] / ours["sample_seconds"]
        print(f"  sample: {rate / ours['bandwidth']:.0%} of the bandwidth ceiling")
        if rates := [
            result.get("tokens_per_second", 0)
            for name, result in results.items()
            if name != "opd_jax" and "failure" not in result
        ]:
            print(
                f"opd_jax has {ours['tokens_per_second'] / max(rates):.2f} times the tokens/s of TRL's fastest trainer."
            )


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        work = prepare(arguments, Path(scratch))
        runs = take_turns(list(arguments.contenders), work, Path(scratch))
    results = {name: summarise(own) for name, own in runs.items()}
    show(results)
    if arguments.out:
        sizes = {key: work[key] for key in ("prompts", "samples", "new_tokens", "steps", "rounds")}
        write_json(arguments.out, {"work": sizes, "results": results})


if __name__ == "__main__":
    main()
