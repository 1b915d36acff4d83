"""`sampler_gap` for each dtype of the cache: the mean distance of the sampler's log-probabilities from the trainer's.

python experiments/benchmark/cache_dtypes.py DATA [MODEL]
"""

import sys

import numpy as np

from opd_jax.checkpoints.compatibility import common_chat
from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.resolve import resolve
from opd_jax.config import ChatFormat, MeshShape, Sampling, Source
from opd_jax.data.conversations import read_prompts
from opd_jax.rollouts.sampler import Sampler
from opd_jax.teachers.compare import compare


def main(data: str, name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    stored = resolve(name)
    model = Loader.suited_to([stored], MeshShape(), "bfloat16").frozen(stored)
    chat = common_chat(stored, [], ChatFormat())
    prompts = chat.prompts([item.prompt for item in read_prompts(Source(path=data, max_rows=8))])
    for dtype in ("bfloat16", "int8"):
        episodes = Sampler(chat.vocabulary, Sampling.read({"max_new_tokens": 128, "cache_dtype": dtype}))(
            model, prompts
        )
        gaps = []
        for episode, scored in zip(episodes, compare(model, model, episodes, chat.vocabulary), strict=True):
            gap = np.abs(episode.sampler_logprobs - scored["student_logprobs"])
            gaps.extend(gap[:-1] if episode.finished else gap)  # only the sampler's are of stopping as one event
        print(f"{dtype}: mean {np.mean(gaps):.4f} and largest {np.max(gaps):.3f} over {len(gaps)} tokens")


if __name__ == "__main__":
    main(*sys.argv[1:])
