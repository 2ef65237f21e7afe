"""Runs a frozen vision tower on one image at a time, and keeps its features on disk for reuse."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from snugfit.data.batches import Batch
from snugfit.data.records import Record
from snugfit.data.token_store import DiskList
from snugfit.data.vision_examples import Pictures, VisionExamples
from snugfit.device_and_budget import Say
from snugfit.errors import BudgetError, UsageError
from snugfit.graph import operations as ops
from snugfit.graph.values import View
from snugfit.inference.evaluator import InferenceTask
from snugfit.inference.forward_passes import ForwardPasses, Runner
from snugfit.models import vision
from snugfit.models.adapters import base_of
from snugfit.planner.plan import Plan
from snugfit.step.eval_step import CommandEvalStep
from snugfit.tasks.base import in_precision
from snugfit.weights.scratch import scratch_folder

_PROBE_SIZE = (64, 64)


class Tower:
    """It is planned for an image of the given `size`."""

    def __init__(self, runner: Runner, size: tuple[int, int], say: Say) -> None:
        self._runner, self._size, self._say = runner, size, say
        fn, limits = in_precision(runner.precision, vision.tower_output), runner.resources.limits()
        self.step = CommandEvalStep(
            runner.model, fn=fn, exact=runner.exact, dynamic=False, **limits
        )
        self._kept, self._places = DiskList(runner.resources.scratch), dict[int, int]()
        self._room_bytes = shutil.disk_usage(scratch_folder(runner.resources.scratch)).free // 2
        self._dtype = torch.float32
        self._refusal: BudgetError | None = None

    def on(self, runner: Runner) -> "Tower":
        """This tower, or for another budget a new one."""
        is_same = runner.resources == self._runner.resources
        return self if is_same else Tower(runner, self._size, self._say)

    def plan(self, pictures: Pictures) -> Plan:
        if self._refusal:
            raise self._refusal
        return self.step.plan(vision.tower_inputs(self._runner.model, pictures.blank(self._size)))

    def like(self, pictures: Pictures) -> Batch | None:
        """The inputs of a prompt with a blank image, or None if the model cannot take them.

        If the tower does not fit, only `plan` says so, so that the whole job can be planned.
        """
        model, size = self._runner.model, self._size
        if not hasattr(base_of(model).base_model, "get_image_features"):
            return None
        record, processed = pictures.lone_record(size), pictures.blank(size)
        batch = vision.tower_inputs(model, processed)
        try:
            output = self.step(batch)
        except BudgetError as error:
            self._refusal, view = error.with_traceback(None), self._traced_features(batch)
            shape = (record["ids"].count(pictures.image_id), *view.shape[1:])
            features = torch.zeros(shape, dtype=getattr(torch, view.dtype))
            return _first_of(self._inputs(record, features, pictures.image_id))
        features = vision.features_in(output).cpu()
        self._dtype, self._shape = features.dtype, features.shape[1:]
        if len(features) != record["ids"].count(pictures.image_id):
            return None
        inputs = self._inputs(record, features, pictures.image_id)
        place = self._runner.resources.device.place
        given, own = ({n: t.to(place) for n, t in b.items()} for b in (processed, inputs))
        is_taken = vision.takes_features(model, given, output, {n: t[None] for n, t in own.items()})
        return _first_of(inputs) if is_taken else None

    def _traced_features(self, batch: Batch) -> View:
        runner = self._runner
        fn = in_precision(runner.precision, _tower_features)
        graph = CommandEvalStep(runner.model, fn=fn, **runner.resources.limits()).graph_of(batch)
        return next(op.inputs()[0] for op in graph.operations if op.name == ops.RESULT)

    def inputs(self, pictures: Pictures, keeps: bool, record: Record) -> Batch:
        """The model's inputs for each of the record's tokens."""
        parts = [
            self._features(pictures, number, key, keeps) for number, key, *_ in record["images"]
        ]
        features = torch.cat([torch.zeros((0, *self._shape), dtype=self._dtype), *parts])
        if len(features) != (count := record["ids"].count(pictures.image_id)):
            raise UsageError(
                f"The image {pictures.media.title(record['images'][0][0])} has {count:,} tokens in "
                f"its text, and {len(features):,} from the model's tower. Add --train-towers."
            )
        return self._inputs(record, features, pictures.image_id)

    def _inputs(self, record: Record, features: torch.Tensor, image_id: int) -> Batch:
        found = {"input_ids": torch.tensor(record["ids"])}
        found |= {name: torch.tensor(numbers) for name, numbers in record["by_token"].items()}
        positions = vision.positions_of(self._runner.model, found, record["layout"])
        is_image = found["input_ids"] == image_id
        spread = features.new_zeros((len(is_image), *features.shape[1:]))
        spread[is_image] = features
        found |= {vision.FEATURES: spread, vision.IS_IMAGE: is_image}
        return found if positions is None else found | {vision.POSITIONS: positions}

    def _features(self, pictures: Pictures, number: int, key: int, keeps: bool) -> torch.Tensor:
        if key in self._places:
            stored = bytearray(self._kept[self._places[key]])
            return torch.frombuffer(stored, dtype=self._dtype).view(-1, *self._shape)
        batch = vision.tower_inputs(self._runner.model, pictures.alone(pictures.image(number)))
        found = vision.features_in(self.step(batch)).cpu()
        if keeps and self._room_bytes > 0:
            self._places[key], self._room_bytes = len(self._kept), self._room_bytes - found.nbytes
            self._kept.add(found.view(torch.uint8).numpy().tobytes())
            if self._room_bytes <= 0:
                self._say(
                    "Note: the images' features fill half of the scratch disk, so no more are kept."
                )
        return found


def _tower_features(model: Any, batch: Batch) -> Any:
    return vision.features_in(vision.tower_output(model, batch))


def _first_of(inputs: Batch) -> Batch:
    return {name: tensor[:1].clone() for name, tensor in inputs.items()}


def largest_size(examples: VisionExamples) -> tuple[int, int]:
    """The size of the image that has the most tokens, as far as the examples show."""
    image_id = examples.pictures.image_id
    found = (
        (record["ids"].count(image_id) / len(record["images"]), width * height, width, height)
        for record in map(examples.__getitem__, range(len(examples)))
        for _, _, width, height in record["images"]
    )
    return max(found, default=(0, 0, *_PROBE_SIZE))[2:]


class TowerPasses(ForwardPasses):
    """The batches run the tower as they are made, so this only plans it."""

    def __init__(
        self,
        task: InferenceTask,
        runner: Runner,
        tower: Tower,
        examples: VisionExamples,
        keeps: bool,
    ) -> None:
        super().__init__(task, runner)
        self._tower, self._examples, self._keeps = tower, examples, keeps

    @cached_property
    def training_steps(self) -> Mapping[str, CommandEvalStep]:
        return {"tower": self._tower.step}

    def plan(self) -> None:
        self._seconds = self._tower.plan(self._examples.pictures).step_seconds

    def seconds(self, update: Sequence[Sequence[int]], is_repeat: bool) -> float:
        count = sum(len(self._examples[row]["images"]) for rows in update for row in rows)
        return 0 if is_repeat and self._keeps else count * self._seconds


class PixelPasses(ForwardPasses):
    """For a tower that is trained, where each example is a batch."""

    def __init__(self, task: InferenceTask, runner: Runner, examples: VisionExamples) -> None:
        super().__init__(task, runner)
        self._examples = examples

    def evaluator(self, examples: Any, batch_tokens: int) -> Any:
        return super().evaluator(examples, 1)

    def batches(
        self,
        update: Sequence[Sequence[int]],
        lengths: Sequence[int],
        usual: Callable[[], list[Batch | None]],
    ) -> list[Batch | None]:
        workers, rows = self.runner.workers, [row for batch in update for row in batch]
        return [self._examples.batch([row], 1, ()) for row in rows[workers.rank :: workers.size]]
