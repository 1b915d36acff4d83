"""The task `loss`: cross-entropy for each token of held-out conversations or documents, as SFT would train them."""

from typing import Any

import numpy as np

from opd_jax.checkpoints.stored import StoredModel
from opd_jax.checkpoints.usage import Usage, as_trained
from opd_jax.config import Generation, Source, Teacher
from opd_jax.data.chat import Chat
from opd_jax.data.documents import holds_documents
from opd_jax.data.hidden import hidden_columns
from opd_jax.data.scan import Reader
from opd_jax.data.sources import Conversations, Documents
from opd_jax.errors import UserError
from opd_jax.evaluation.statistics import mean_per_token
from opd_jax.evaluation.tasks import check_task, label_of
from opd_jax.models.model import Model
from opd_jax.parallel.parts import my_part
from opd_jax.teachers.compare import token_logprobs

_ROWS_AT_ONCE = 256


class HeldOutLoss:
    teacher = None

    def __init__(self, data: str, settings: Generation, usage: Usage, chat: Chat, model: StoredModel, dtype: str):
        check_task("loss", data)
        context = model.architecture.context
        source = as_trained(settings, usage, "loss").part(
            Source, path=data, max_prompt_tokens=context, max_tokens=context
        )
        self.data, self.chat, self.settings = data, chat, source.model_dump() | {"dtype": dtype}
        self.rows: Conversations | Documents
        if holds_documents(source):
            self.rows = Documents(source, chat, context)
        else:
            hidden = hidden_columns(usage.get("teachers_column", ""), settings.environment)
            self.rows = Conversations(Reader(source, Teacher(), chat, context, imitates=True, hidden=hidden))
        for what, count in self.rows.counts.items():
            if count and ("cut" in what or "long" in what):
                raise UserError(f"{data} does not fit the model's context of {context} tokens: {count} {what}.")
        self.label = label_of(
            "loss", self.rows.checksum, chat.template, chat.tokens_fingerprint, dtype, model.architecture.rope
        )
        self.longest = self.rows.longest_episode()

    def __call__(self, student: Model, teacher: object, name: str) -> dict[str, Any]:
        part, count = my_part(student.mesh), len(self.rows)
        sums, lengths = np.zeros(count), np.zeros(count)
        for first in range(0, count, _ROWS_AT_ONCE * part.parts):
            own = range(first + part.number, min(count, first + _ROWS_AT_ONCE * part.parts), part.parts)
            pairs = [(row, episode) for row in own for episode in self.rows.episodes(row)]
            found = token_logprobs(student, [episode for _, episode in pairs], self.chat.vocabulary, self.longest)
            totals = [(row, -float(each.sum()), len(each)) for (row, _), each in zip(pairs, found, strict=True)]
            for row, loss, length in (total for each in part.gather(totals) for total in each):
                sums[row] += loss
                lengths[row] += length
        mean, interval = mean_per_token(sums, lengths)
        rows = [
            {"problem": row, "loss": sums[row] / max(1, lengths[row]), "length": int(lengths[row])}
            for row in range(count)
        ]
        head = {
            "model": name,
            "settings": self.settings,
            "task": "loss",
            "data": self.data,
            "problems": count,
            "samples": 1,
        }
        return head | {"loss": mean, "interval": interval, "mean_length": float(lengths.mean()), "rows": rows}
