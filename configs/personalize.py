"""Wins back an instruct model's behaviour after `midtrain`, by distilling from the original on Tulu 3 prompts."""

from ml_collections import ConfigDict

from opd_jax.configs import distill
from opd_jax.configs._post import TULU, at_scale, default_workdir, models


def get_config(family: str = "") -> ConfigDict:
    config = at_scale(distill.get_config())
    config.student.model, config.teacher.model = default_workdir("midtrain", family), models(family).instruct
    config.data.path = TULU
    config.loss.name = "sampled_reverse_kl"
    config.chat.template_args = {"enable_thinking": False}
    config.sampling.max_new_tokens = 4096
    config.checkpoint.every, config.checkpoint.keep_weights_every = 20, 20
    return config
