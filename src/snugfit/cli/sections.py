"""Sorts a command's many options under headings, in its help."""

from typing import Any

from typer.core import TyperCommand

_SECTIONS = {
    "Memory and machine": "budget device host_budget threads scratch precision exact cache "
    "workers bandwidth worker_timeout",
    "Model": "task revision base trust_remote_code quantize",
    "What is trained": "lora lora_alpha lora_dropout lora_targets full strategy freeze layer_decay "
    "adapt_norms monitor_every",
    "Data": "max_length pack prompt_field answer_field messages_field text_field pair_field "
    "label_field labels image_size skip_bad_rows encoding separator sheet dataset_config split",
    "Conversations": "chat_template template_option omit",
    "Optimization": "steps epochs max_minutes batch_size accumulate lr head_lr warmup_steps "
    "schedule weight_decay clip_norm label_smoothing seed",
    "Evaluation and saving": "eval eval_split eval_every eval_limit holdout save_every "
    "save_minutes keep",
}


class InSections(TyperCommand):
    """Options that no section names come first."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters = self.get_params(ctx)
        records = {p.name: record for p in parameters if (record := p.get_help_record(ctx))}

        def taken(names: list[Any]) -> list[tuple[str, str]]:
            return [records.pop(name) for name in names if name in records]

        arguments = taken([p.name for p in parameters if p.param_type_name == "argument"])
        sections = {title: taken(names.split()) for title, names in _SECTIONS.items()}
        for title, rows in {
            "Arguments": arguments,
            "Options": taken([*records]),
            **sections,
        }.items():
            with formatter.section(title):
                formatter.write_dl(rows)
