"""A run's model, data and fixed settings. A resume must match those in its checkpoint."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from snugfit.checkpoint import checkpoint_folder, save_load, state_encoding, versioned_json
from snugfit.compiler.numerics import digest
from snugfit.data.batches import Dataset
from snugfit.errors import DamageError, UsageError
from snugfit.models.manifests import BaseFingerprint, config_differences
from snugfit.options.declaration import declarations, flag_of
from snugfit.options.training import TrainOptions
from snugfit.training.job import Job
from snugfit.training.optimization import Rates
from snugfit.weights.fingerprints import indented_lines

STATE_NAME = "course"
TRAIN_STATE = "learning"
"""The key, in the same state, of where the strategy and the monitor have got to."""

READING = 2
"""This rises whenever the same rows come to give other examples. A record without it has 1."""

_STEPS_DIGESTED = 100


def fixed_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings (the options as `run.json` has them) that may not change on resuming."""
    fixed = {name: settings[name] for name, _, d in declarations(TrainOptions) if d.fixed}
    for name in ("lora_targets", "train_whole", "freeze", "template_option", "omit"):
        fixed[name] = ",".join(sorted(fixed[name]))
    fixed |= {name: ",".join(fixed[name]) for name in ("labels", "data_weights")}
    fixed["optimizer"] = None if fixed["optimizer"] == "adamw" else fixed["optimizer"]
    resolved = ("adapts_head", "spares_towers")
    fixed |= {name: settings[name] for name in resolved}
    fixed["end_to_end"] = settings["end_to_end"] or None
    # A record lacks the settings that came after it, so each is None when it is not used.
    later: tuple[str, ...] = (
        "freeze",
        "adapt_norms",
        "pack",
        "labels",
        "template_option",
        "omit",
        "train_towers",
    )
    later += ("dora", "rslora", "train_whole", "data_weights")
    return fixed | {name: fixed[name] or None for name in (*later, *resolved)}


@dataclass
class RunIdentity:
    """`model`, `data` and `evaluation` each have a name, and digests of what that stood for."""

    settings: dict[str, Any]
    model: dict[str, Any]
    data: dict[str, Any]
    evaluation: dict[str, Any] | None
    lengths: list[int]
    rates: Rates

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = json.loads(json.dumps(asdict(self)))
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        recorded = _from_state(state)
        if lines := list(self._differences(recorded)):
            raise UsageError(f"it is another run's: {'; '.join(lines)}")
        if self.settings["end_to_end"] == recorded.settings.get("end_to_end"):
            self.lengths = recorded.lengths
        self.rates = recorded.rates
        self.evaluation = self.evaluation or recorded.evaluation

    @property
    def is_read_as_now(self) -> bool:
        return bool(self.data.get("reading", 1) == READING)

    @property
    def is_sorted(self) -> bool:
        """Whether its batches are dealt in order of length. A run keeps the order that it began."""
        return bool(self.data.get("sorted"))

    @property
    def is_divided(self) -> bool:
        """Whether it evaluates on a part of its data, and so does not train on that."""
        return bool(self.data.get("divided"))

    @property
    def evaluated_count(self) -> int | None:
        return int(self.evaluation["examples"]) if self.evaluation else None

    def least_steps(self, example_count: int) -> int:
        """A run keeps its steps if its rows give fewer examples than an earlier release made."""
        has_lost = not self.is_read_as_now and example_count < self.data["examples"]
        return self.rates.steps if has_lost else 1

    def has_edited_data(self, job: Job, checkpoints: Path) -> bool:
        """Whether the data has another count of rows, and was written after the last checkpoint."""
        examples, data, run = job.examples, job.options.data, checkpoints.parent.resolve()
        assert data
        if self.data["examples"] in (len(examples), getattr(examples, "row_count", None)):
            return False
        saved_at = checkpoint_folder.entries(checkpoints)[-1].path.stat().st_mtime
        files = (p for p in (data, *data.rglob("*")) if p.is_file())
        return any(p.stat().st_mtime > saved_at for p in files if run not in p.resolve().parents)

    def is_relabelled_since(self, then: "RunIdentity") -> bool:
        pairs = ((self.data, then.data), (self.evaluation, then.evaluation))
        differs = any(now and old and now["digest"] != old["digest"] for now, old in pairs)
        return differs and not then.is_read_as_now

    def require_same(
        self, recorded: "RunIdentity", run: Path, is_data_edited: bool = False
    ) -> None:
        """Digests cannot vouch for data that was read in an earlier way, so the caller does."""
        if lines := list(self._differences(recorded, is_data_edited)):
            raise UsageError(
                f"{run} holds a run that this command would change:\n{indented_lines(lines)}"
                "To resume it, put these back. To start another run, choose another --out."
            )

    def _differences(self, then: "RunIdentity", is_data_edited: bool = False) -> Iterator[str]:
        changed = [name for name, now in self.settings.items() if then.settings.get(name) != now]
        # That changes only the rounding.
        changed = [name for name in changed if name != "end_to_end"]
        if not then.is_read_as_now:
            # A template may now refuse rows until one of these is given.
            changed = [name for name in changed if name not in ("template_option", "omit")]
        for name in changed:
            now, old = (shown(identity.settings.get(name)) for identity in (self, then))
            yield f"{flag_of(name)} is {now}, and was {old}"
        if self.rates.steps < then.rates.steps:
            yield f"it would take {self.rates.steps:,} steps, and was to take {then.rates.steps:,}"
        for difference in config_differences(then.model["config"], self.model["config"]):
            yield f"MODEL: {difference}"
        for part in ("weights", "adapter"):
            if self.model[part] != then.model[part]:
                what = "other weights" if part == "weights" else "another adapter"
                yield f"MODEL: {self.model['name']} has {what} than {then.model['name']} had"
        if self.model.get("teacher") != then.model.get("teacher"):
            yield "--teacher is another model than it was, or none"
        if self.is_relabelled_since(then) and not is_data_edited:
            return
        if not {"max_length", "holdout", "image_size", "pack", "labels", "data_weights"} & set(
            changed
        ):
            yield from _data_differences("DATA", self.data, then.data)
            if self.evaluation and then.evaluation:
                yield from _data_differences(
                    "--eval and --eval-limit", self.evaluation, then.evaluation
                )
        same_data = self.data["examples"] == then.data["examples"] and not changed
        if same_data and self.data["order"] != then.data["order"]:
            yield "this release of NumPy shuffles the examples in another order"


def _data_differences(title: str, now: Mapping[str, Any], then: Mapping[str, Any]) -> Iterator[str]:
    if now["digest"] == then["digest"]:
        return
    if now["examples"] != then["examples"]:
        how = f"{now['examples']:,} examples, and {then['name']} gave {then['examples']:,}"
    else:
        how = f"other tokens, images or labels than {then['name']} did"
    yield f"{title}: {now['name']} gives {how}"


def shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not set" if value in (None, "", ()) else str(value)


def _from_state(state: Mapping[str, Any]) -> RunIdentity:
    own = {name: part for name, part in state.items() if name != TRAIN_STATE}
    return RunIdentity(**{**own, "rates": Rates(**state["rates"])})


def recorded_identity(checkpoints: Path) -> RunIdentity | None:
    """The identity in the newest checkpoint whose record is whole. Restoring reports the others."""
    for entry in reversed(checkpoint_folder.entries(checkpoints)):
        path = entry.path / save_load.RECORD_NAME
        try:
            with versioned_json.parsing(path):
                objects = save_load.read_contents(entry.path).state["objects"]
                return _from_state(state_encoding.decode(objects[f"state[{STATE_NAME!r}]"], {}))
        except DamageError:
            continue
    return None


def identity_of(job: Job) -> RunIdentity:
    options, base, held_out = job.options, BaseFingerprint.of(job.original), job.data.held_out
    model = {
        "name": options.model,
        "base": base.name,
        "asked_revision": options.revision,
        "revision": base.revision,
        "config": base.config,
        "weights": digest(sorted(base.tensors.items())),
        "adapter": job.adapter_digest(),
    }
    model |= {"teacher": job.data.teacher_digest} if options.teacher else {}
    order = digest(list(job.order.updates(min(job.order.steps_per_epoch, _STEPS_DIGESTED))))
    return RunIdentity(
        settings=fixed_settings(job.settings()),
        model=model,
        data=_described(" and ".join(map(str, options.sources)), job.examples)
        | {"digest": job.data.digest(), "order": order, "reading": READING}
        | {"sorted": job.order.lengths is not None, "divided": bool(held_out) and not options.eval},
        evaluation=_described(options.eval or options.data, held_out) if held_out else None,
        lengths=list(job.lengths),
        rates=Rates(options.schedule, job.steps, job.duration.warmup_steps),
    )


def _described(path: object, examples: Dataset) -> dict[str, Any]:
    return {"name": str(path), "examples": len(examples), "digest": examples.digest()}
