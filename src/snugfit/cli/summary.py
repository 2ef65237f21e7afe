"""`snugfit summary`."""

import json
from typing import Annotated, Any

from snugfit.cli.flags import Json, Model, flag, model_folder, with_options
from snugfit.display import libraries, output
from snugfit.options.declaration import layer_names
from snugfit.options.model_and_data import MAX_LENGTH, CommonOptions
from snugfit.options.training import LORA_RANK


@with_options(CommonOptions, only=("revision", "trust_remote_code"))
def summary(
    model: Model,
    as_json: Json = False,
    lora: Annotated[
        int | None, flag("Show it with a LoRA adapter of this rank.", metavar="RANK", least=1)
    ] = None,
    lora_targets: Annotated[
        str | None, flag("The layers to adapt.", shown="all-linear", metavar="NAMES")
    ] = None,
    batch_size: Annotated[
        int | None, flag("Also show what a batch of this many examples costs.", least=1)
    ] = None,
    max_length: Annotated[
        int | None, flag("The tokens in each example.", shown=MAX_LENGTH, least=1)
    ] = None,
    depth: Annotated[int | None, flag("Show the tree to this depth.", shown="all", least=0)] = None,
    **given: Any,
) -> None:
    """Show a model's layers, parameters and bytes. It needs only the model's config.json."""
    with libraries.loading(output.say_aside):
        from snugfit.models import meta_model
        from snugfit.models.model_files import TRUSTS_REMOTE_CODE, Source
        from snugfit.summary.model_summary import ModelSummary

    TRUSTS_REMOTE_CODE.set(given["trust_remote_code"])
    targets = layer_names(lora_targets or "")
    rank = lora or (LORA_RANK if lora_targets else None)
    opened = meta_model.open_to_inspect(
        Source(model_folder(model), given["revision"]), rank, targets
    )
    batch = None
    if batch_size or max_length:
        batch = meta_model.sample_batch(opened, batch_size or 1, max_length, MAX_LENGTH)
    found = ModelSummary.from_module(opened, batch)
    output.show(json.dumps(found.to_dict()) if as_json else found.table(depth))
