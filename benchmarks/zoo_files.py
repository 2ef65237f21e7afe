"""Every causal architecture in miniature, saved and then trained for a step by the command.

A model passes if the step is taken and none of its frozen weights was read into memory on opening.
"""

import json
import tempfile
from pathlib import Path

import tokenizers
import transformers
import zoo
from miniatures import miniature

import snugfit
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
            snugfit.train(folder, data, out=out, quiet=True)
        except Exception as error:
            is_refused = isinstance(error, snugfit.SnugfitError)
            return "refused" if is_refused else "failed", str(error)[:200]
    return "trained", ""


if __name__ == "__main__":
    # What transformers transposes is kept in memory if it is this small, as all is here.
    rearranging._LEAST_FILED_BYTES = 0  # noqa: SLF001
    zoo.judge_causal_models(judge, __doc__)
