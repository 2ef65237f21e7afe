"""Every causal architecture in miniature, saved and then trained for a step by the command.

A model passes if the step is taken and none of its frozen weights was read into memory on opening.
"""

import argparse
import json
import multiprocessing
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import tokenizers
import torch
import transformers
from miniatures import architectures, miniature

import snugfit
from snugfit.commands.train import train
from snugfit.options.training import TrainOptions
from snugfit.weights import rearranging
from snugfit.weights.stored_weight import StoredWeight

_WORDS = ["</s>", "<pad>", "<s>", "<unk>", *"abcdefghijklmnop"]


def save(name: str, folder: Path) -> None:
    miniature("causal", name)[0].save_pretrained(folder)
    ids = {word: number for number, word in enumerate(_WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(
        folder
    )


def judge(name: str) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as temporary:
        folder, data, out = (Path(temporary, part) for part in ("model", "a.jsonl", "run"))
        try:
            save(name, folder)
            transformers.AutoModelForCausalLM.from_pretrained(folder)
        except Exception as error:
            return "unbuilt", repr(error)[:80]
        rows = ({"text": " ".join(_WORDS[start:])} for start in (5, 6))
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        try:
            opened = snugfit.load(folder, auto_class=transformers.AutoModelForCausalLM)
            frozen = [(n, p) for n, p in opened.named_parameters() if not p.requires_grad]
            if read := [n for n, p in frozen if not isinstance(p, StoredWeight)]:
                return "read into memory", read[0]
            silent = dict.fromkeys(("say", "progress", "evaluating", "working"), lambda *_: None)
            train(TrainOptions(model=str(folder), data=data, out=out), SimpleNamespace(**silent))
        except Exception as error:
            is_refused = isinstance(error, snugfit.SnugfitError)
            return "refused" if is_refused else "failed", str(error)[:200]
    return "trained", ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types; by default all")
    names = parser.parse_args().names or [n for kind, n in architectures() if kind == "causal"]
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    # What transformers transposes is kept in memory if it is this small, as all is here.
    rearranging._LEAST_FILED_BYTES = 0  # noqa: SLF001
    # Once, for all the processes that are forked.
    judge("llama")
    verdicts = Counter[str]()
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        for name, (verdict, why) in zip(names, pool.imap(judge, names), strict=True):
            verdicts[verdict] += 1
            print(name, verdict, why, flush=True)
    print(dict(verdicts))
