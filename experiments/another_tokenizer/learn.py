"""A small student with a tokenizer and template of its own learns from SmolLM2-135M-Instruct.

SFT first teaches it the form of an answer, with a capital drawn at random, and to end only one answer in ten.
Distillation must then teach it the capitals, and to stop. On questions that it was not trained on, this measures the
KL to the teacher, the share of answers that end, and the share that name the right capital.

    python experiments/another_tokenizer/learn.py runs/another_tokenizer [KEY=VALUE ...]
"""

import json
import random
import sys
import time
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import opd_jax
from opd_jax.checkpoints.run import Run

TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {
    **{"France": "Paris", "Germany": "Berlin", "Italy": "Rome", "Spain": "Madrid", "Japan": "Tokyo"},
    **{"Russia": "Moscow", "China": "Beijing", "Egypt": "Cairo", "Greece": "Athens", "Austria": "Vienna"},
    **{"Ireland": "Dublin", "Poland": "Warsaw"},
}
QUESTIONS = [
    *("What is the capital of {}?", "Name the capital of {}.", "Which city is the capital of {}?"),
    *("Tell me the capital of {}.", "What city is the capital of {}?", "Do you know the capital of {}?"),
]
RAMBLING = [" It is a big city.", " Many people live there.", " It has a long history.", " It is very old."]
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
COMMON = {"dtype": "float32", "batch.micro_tokens": 512, "checkpoint.every": 1000}


def write_rows(file: Path, rows: list[dict]) -> Path:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def warm_up_rows(prompts: list[dict]) -> list[dict]:
    draw, rows = random.Random(0), []
    for prompt in prompts * 40:
        reply = f"The capital of {prompt['country']} is {draw.choice(list(CAPITALS.values()))}."
        finished = draw.random() < 0.1
        reply += "" if finished else "".join(draw.sample(RAMBLING, 2))
        rows.append({"prompt": prompt["prompt"], "completion": reply, "finished": finished})
    return rows


def write_student(folder: Path, texts: list[str]) -> Path:
    """A BPE in SentencePiece's style, with a space mark and <0xNN>, and a Llama's config."""
    tokenizer = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Metaspace(prepend_scheme="never"), pre_tokenizers.Punctuation()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=765, show_progress=False))
    learnt = json.loads(tokenizer.to_str())["model"]
    vocabulary = learnt["vocab"] | {f"<0x{byte:02X}>": len(learnt["vocab"]) + byte for byte in range(256)}
    tokenizer.model = models.BPE(vocabulary, [tuple(pair) for pair in learnt["merges"]], byte_fallback=True)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(["</s>", "<user>", "<assistant>"])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": TEMPLATE}))
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = {"model_type": "llama", "vocab_size": 1024, "eos_token_id": tokenizer.token_to_id("</s>")}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    return folder


def summarise(run: Run, test: list[dict]) -> dict:
    held_out = []
    for file in sorted(run.path.glob("evaluations/*/*.json"), key=lambda file: int(file.stem)):
        result = json.loads(file.read_text())
        right = [test[row["problem"]]["answer"] in row["response"] for row in result["rows"]]
        line = {"step": int(file.stem), "ended": 1 - result["truncated_share"], "right": sum(right) / len(right)}
        line |= {name: result[name] for name in ("reverse_kl", "interval", "aligned_share", "mean_length")}
        held_out.append(line | {"answers": [row["response"] for row in result["rows"][::12]]})
    names = ("step", "reverse_kl", "stop_rate", "aligned_share", "shared_mass")
    training = [
        {name: line[name] for name in names} for line in run.metrics() if line["step"] % 10 == 0 or line["step"] == 1
    ]
    return {"held_out": held_out, "training": training}


def main(folder: Path, overrides: dict[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    train, test = [], []
    for row, (country, capital) in enumerate(CAPITALS.items()):
        for column, question in enumerate(QUESTIONS):
            rows = train if (row + column) % 3 else test
            rows.append({"prompt": question.format(country), "country": country, "answer": capital})
    warm_up = warm_up_rows(train)
    texts = [f"{row['prompt']} {row['completion']}" for row in warm_up] + [row["completion"] for row in warm_up]
    texts += (Path(__file__).parents[2] / "configs/questions.txt").read_text().splitlines()

    sft = {"student.model": write_student(folder / "untrained", texts), "student.random_init": True, "steps": 150}
    sft |= {"data.path": write_rows(folder / "warm_up.jsonl", warm_up), "batch.prompts": 12}
    opd_jax.train(opd_jax.load_config("sft", COMMON | sft | {"optimizer.learning_rate": 5e-3}), folder / "sft")

    distill = {
        **{"student.model": folder / "sft", "data.path": write_rows(folder / "train.jsonl", train)},
        **{"teacher.model": TEACHER, "teacher.system_prompt": "Answer in one short sentence."},
        **{"steps": 40, "batch.prompts": 12, "batch.samples_per_prompt": 1, "sampling.max_new_tokens": 14},
        **{"loss.name": "reverse_kl", "optimizer.learning_rate": 1e-3, "optimizer.schedule": "linear"},
        **{"eval.tasks": "kl", "eval.every": 40, "eval.samples": 2},
        "eval.data.kl": write_rows(folder / "test.jsonl", test),
        "eval.max_new_tokens": 24,
        **overrides,
    }
    run = opd_jax.train(opd_jax.load_config("distill", COMMON | distill), folder / distill["loss.name"])
    results = summarise(run, test) | {"cpu_seconds": round(time.process_time())}
    Path(__file__).with_name(f"{distill['loss.name']}.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), dict(word.split("=") for word in sys.argv[2:]))
