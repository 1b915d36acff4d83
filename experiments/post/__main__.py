"""Runs experiments of the post, from the root of a checkout. The same command again skips what is finished."""

import sys
from argparse import ArgumentParser, Namespace

import jax

from experiments.post import personalization, reasoning, rewards, slips, tokens
from experiments.post.scales import SCALES, load_scale
from experiments.post.study import Study
from opd_jax import cli
from opd_jax.files import location
from opd_jax.parallel import hosts
from opd_jax.reports.plots import png

EXPERIMENTS = {
    experiment.__name__: experiment
    for experiment in (
        reasoning.off_policy,
        reasoning.reasoning,
        personalization.personalization,
        rewards.dense_reward,
        rewards.one_prompt,
        personalization.self_training,
        personalization.continual,
        reasoning.discount,
        tokens.token_view,
        reasoning.losses,
        slips.slips,
        personalization.assistant,
    )
}


def run(arguments: Namespace) -> None:
    folder = location(arguments.workdir or f"runs/post/{arguments.config}").resolve()
    out = location(arguments.out) if arguments.out else folder / "results"
    study = Study(load_scale(arguments.config, folder, arguments.overrides), folder)
    study.prepare()
    for name in arguments.experiments:
        if name == "models":
            continue
        result = EXPERIMENTS[name](study)
        result.hardware = f"{jax.device_count()} x {jax.devices()[0].device_kind}, JAX {jax.__version__}"
        if hosts.is_leader():
            result.write(out / f"{name}.jsonl")
            (out / f"{name}.png").write_bytes(png(result.figure()))
            print(f"\n{result.table()}\n\nThe figure is {out / name}.png")


def main(argv: list[str] | None = None) -> int:
    parser = ArgumentParser(prog="python -m experiments.post", description=__doc__, allow_abbrev=False)
    choices = [*EXPERIMENTS, "models"]
    parser.add_argument("experiments", nargs="+", choices=choices, help="`models` only makes the world and its models")
    parser.add_argument("--scale", dest="config", choices=SCALES, default="small")
    parser.add_argument("--workdir", metavar="DIR", help="default: runs/post/SCALE")
    parser.add_argument("--out", metavar="DIR", help="for the results and figures; default: results/ in the workdir")
    parser.epilog = "--config.KEY=VALUE overrides a setting of the scale; docs/experiments.md lists them."
    parser.set_defaults(run=run)
    cli.flags.add_host_flags(parser)
    return cli.execute(parser, argv)


if __name__ == "__main__":
    sys.exit(main())
