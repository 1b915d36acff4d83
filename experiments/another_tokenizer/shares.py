"""The share of a student's tokens that a teacher with another tokenizer can score, on given text. It needs no weights.

    python experiments/another_tokenizer/shares.py QWEN3_FOLDER GSM8K.jsonl CHAT.jsonl

GSM8K's rows have `answer`, and the chat's have `response`.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import numpy as np

from opd_jax.checkpoints.resolve import resolve_served
from opd_jax.data.batch import Episode
from opd_jax.data.chat import Chat
from opd_jax.data.tokenization import Tokenization
from opd_jax.teachers.alignment import NONE, Aligner

PAIRS = [("SmolLM2", "Qwen3"), ("Qwen3", "SmolLM2"), ("XLM-R", "SmolLM2"), ("SmolLM2", "XLM-R")]  # student, teacher


def shares(student: Chat, aligner: Aligner, texts: list[str]) -> dict[str, float]:
    aligned, sampled = [], []
    for ids in student.encode_all(texts):
        completion, prompt = np.append(ids, student.stop_ids[0]), np.zeros(1, int)
        places = aligner(Episode(prompt, completion, True, teacher_prompt=prompt)).places
        aligned += (places != NONE).tolist()
        sampled += ((places != NONE) & aligner.is_shared(completion)).tolist()
    return {"tokens": len(aligned), "aligned": round(np.mean(aligned), 4), "also_shared": round(np.mean(sampled), 4)}


def main(qwen: str, gsm8k: str, chat: str) -> None:
    xlm = Path(huggingface_hub.hf_hub_download("FacebookAI/xlm-roberta-base", "tokenizer.json")).read_text("utf-8")
    tokenizations = {
        "SmolLM2": resolve_served("HuggingFaceTB/SmolLM2-135M-Instruct", "").tokenization,
        "Qwen3": resolve_served(qwen, "").tokenization,
        "XLM-R": Tokenization({"tokenizer.json": xlm}, "", (2,)),
    }
    chats = {name: Chat(replace(each, template=""), len(each.tokenizer)) for name, each in tokenizations.items()}
    texts = {
        name: [json.loads(line)[column] for line in Path(file).read_text("utf-8").split("\n") if line]
        for name, file, column in (("gsm8k", gsm8k, "answer"), ("chat", chat, "response"))
    }
    results = []
    for student, teacher in PAIRS:
        aligner = Aligner(chats[student], chats[teacher], sys.maxsize)
        found = {name: shares(chats[student], aligner, each) for name, each in texts.items()}
        results.append({"student": student, "teacher": teacher} | found)
    Path(__file__).with_name("shares.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
