"""The post's on-policy distillation on DeepMath, from the checkpoint of `off_policy`."""

from ml_collections import ConfigDict

from opd_jax.configs import distill
from opd_jax.configs._post import DEEPMATH, at_scale, default_workdir, models


def get_config(family: str = "") -> ConfigDict:
    config = at_scale(distill.get_config())
    config.student.model, config.teacher.model = default_workdir("off_policy", family), models(family).instruct
    config.data.path = DEEPMATH
    config.loss.name = "sampled_reverse_kl"
    config.steps = 200 if family else 150
    config.batch.prompts = 512
    config.sampling.max_new_tokens = 16384
    config.checkpoint.every, config.checkpoint.keep_weights_every = 25, 25
    return config
