"""Teaches a small chat model to turn a request into a record, within 1 GiB of memory."""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CITIES = ["Oslo", "Lima", "Cairo", "Osaka", "Dublin", "Quito", "Perth", "Porto", "Accra", "Riga"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
REQUESTS = [
    "Book {seats} seats to {city} on {day}.",
    "We need to be in {city} on {day}, and there are {seats} of us.",
    "On {day}, can you get {seats} people to {city}?",
    "I would like {seats} tickets for {day}, going to {city}.",
]
# Neither the wording nor the city is in the training data.
QUESTION = "Please find us 4 seats to Nairobi this Thursday."


def write_data(path: Path, count: int = 96) -> None:
    numerics = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            trip = {
                "city": numerics.choice(CITIES),
                "day": numerics.choice(DAYS),
                "seats": numerics.randint(2, 9),
            }
            row = {"prompt": numerics.choice(REQUESTS).format(**trip), "answer": json.dumps(trip)}
            print(json.dumps(row), file=file)


def show_answers(run: Path) -> None:
    """The result is an ordinary PEFT adapter, so this needs nothing of snugfit."""
    import peft
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(run)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(run, dtype=torch.float32)
    chat = [{"role": "user", "content": QUESTION}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    def answer() -> str:
        tokens = model.generate(**inputs, max_new_tokens=32, do_sample=False)
        text = tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return " ".join(text.split())

    print(f"\nQuestion: {QUESTION}")
    with model.disable_adapter():
        print(f"Before:   {answer()}")
    print(f"After:    {answer()}")


def main() -> None:
    Path("demo-run").mkdir(exist_ok=True)
    folder = Path("demo-run", Path(tempfile.mkdtemp(prefix="trips-", dir="demo-run")).name)
    write_data(folder / "trips.jsonl")
    arguments = ["train", MODEL, str(folder / "trips.jsonl"), "--out", str(folder / "run")]
    arguments += ["--budget", "1GiB", "--steps", "20", "--lr", "1e-3"]
    print("$ snugfit", *arguments, flush=True)
    if status := subprocess.run([sys.executable, "-m", "snugfit", *arguments]).returncode:
        sys.exit(status)
    show_answers(folder / "run")


if __name__ == "__main__":
    main()
