"""The task of a vision-language model: to answer in a conversation that has images in it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from snugfit.data import example_display, image_rows
from snugfit.data.batches import Batch, Dataset
from snugfit.data.conversations import IMAGE_MARK
from snugfit.data.dataset_files import DataFiles
from snugfit.data.predict_inputs import with_system
from snugfit.data.records import RecordStore
from snugfit.data.rows import RowError
from snugfit.data.vision_examples import PixelExamples, VisionExamples, read_vision
from snugfit.device_and_budget import Say, refusing
from snugfit.errors import UsageError
from snugfit.inference.forward_passes import Evaluates, ForwardPasses, Runner
from snugfit.inference.loaded_model import LoadedModel
from snugfit.models import adapters, export, loading, model_files, vision
from snugfit.models.adapters import base_of
from snugfit.models.generation.kv_cache import spare_bytes
from snugfit.models.generation.sampling import DecoderSize, Request, Sampling, generate
from snugfit.models.generation.with_images import DecoderWithImages
from snugfit.names import is_part_of
from snugfit.options.inference import EvalOptions, InferenceOptions, PredictOptions
from snugfit.tasks import held_out, vision_inputs
from snugfit.tasks.answer_scoring import evaluator_for
from snugfit.tasks.base import (
    Answered,
    ExamplePreview,
    JobStart,
    Task,
    TaskData,
    TrainingRequest,
    Unpadded,
    in_precision,
)
from snugfit.tasks.chat_options import chat_for
from snugfit.tasks.generation import Generation
from snugfit.tasks.language_base import Answer, fields_for, sampling_for, stops_of
from snugfit.tasks.language_data import length_for, usage_of
from snugfit.tasks.vision_tower import PixelPasses, Tower, TowerPasses, largest_size
from snugfit.tracing.model_call import LossFunction

_MOST_HELD_OUT = 100


@dataclass(frozen=True, eq=False)
class VisionLanguage(Generation):
    """The `tower` and the `examples` are there once the model is open."""

    trains_towers: bool = False
    tower: Tower | None = field(default=None, repr=False)
    examples: VisionExamples | None = None
    keeps_features: bool = False

    name, model_class = "vision-language", "AutoModelForImageTextToText"
    pipeline_tag = "image-text-to-text"
    data_description, holds_out, calibration_limit = "conversations with images", True, 32
    options = Generation.options - {"pack", "chat"} | {
        *("image", "image_size", "train_towers", "media_folder", "fetch_urls")
    }

    @classmethod
    def suits(cls, config: Any) -> bool:
        if config.is_encoder_decoder or vision.image_id_of(config) is None:
            return False
        return model_files.has_class(config, cls.auto_class())

    @classmethod
    def can_train(cls, request: TrainingRequest) -> bool:
        return cls.suits(request.config)

    @classmethod
    def recognises(cls, request: TrainingRequest) -> bool:
        """On text alone, a model that can be opened as a language model is trained as one."""
        if not cls.suits(request.config):
            return False
        is_own = isinstance(request.own_task, cls) and bool(request.reference.adapter)
        if is_own or not model_files.is_causal(request.config):
            return True
        return bool(request.fields) and vision_inputs.has_images(request.files)

    @classmethod
    def of_model(cls, config: Any) -> "VisionLanguage | None":
        return cls() if cls.suits(config) and not model_files.is_causal(config) else None

    @classmethod
    def of_use(cls, model: LoadedModel, options: InferenceOptions, own: Task) -> Task | None:
        if type(own) is not Generation or not cls.suits(model.config):
            return None
        path = options.data if isinstance(options, EvalOptions) else getattr(options, "file", None)
        data = (
            DataFiles.at(path, options.reading, held_out=True) if path and path.exists() else None
        )
        return cls() if getattr(options, "image", ()) or vision_inputs.has_images(data) else None

    def usage(self) -> dict[str, Any]:
        return {"task": self.name}

    @classmethod
    def read(cls, request: TrainingRequest, say: Say) -> TaskData:
        options, reference, config = request.options, request.reference, request.config
        if options.train_towers and options.data is None:
            raise UsageError(
                "A tower's sizes follow from its images. Give DATA, or leave out --train-towers."
            )
        chat = chat_for(options, reference, config)
        processor = vision_inputs.processor_for(reference, chat, options.image_size)
        length = length_for(request, processor.tokenizer)
        pictures, encoder = vision_inputs.readers_for(
            processor, chat, config, options, request.resources, length
        )
        task = cls(options.train_towers)
        if options.data is None:
            return TaskData(task, VisionExamples(RecordStore(), pictures), max_length=length)

        def read(data: DataFiles, limit: int | None) -> tuple[VisionExamples, str]:
            return read_vision(data, options.suiting(data).fields, pictures, encoder, limit)

        examples, held = held_out.read_both(options, read, say, _MOST_HELD_OUT)
        return TaskData(
            task,
            examples,
            held,
            max_length=length,
            files=export.pack_tokenizer(processor, reference.tokenizer),
            usage=usage_of(request, examples, chat),
            sample=example_display.on_one_line(
                processor.tokenizer, examples[0]["ids"], examples[0]["marks"]
            ),
        )

    def frozen_modules(self, model: Any) -> tuple[str, ...]:
        return () if self.trains_towers else adapters.towers_of(model)

    @property
    def adapts_towers(self) -> bool:
        return True

    def peft_caveat(self) -> str:
        return f"With PEFT, open its base as transformers.{self.model_class}, and then add it."

    def started(self, data: TaskData, start: JobStart) -> TaskData:
        examples, held, model = data.examples, data.held_out, base_of(start.runner.model)
        assert isinstance(examples, VisionExamples)
        towers = adapters.towers_of(model)
        # An adapter that is trained further may be on the tower.
        if any(p.requires_grad for name, p in model.named_parameters() if is_part_of(name, towers)):
            examples, held = PixelExamples(**vars(examples)), held and PixelExamples(**vars(held))
            return replace(
                data, task=replace(self, examples=examples), examples=examples, held_out=held
            )
        task = self.with_tower(examples, start.runner, start.say, start.is_cached)
        assert task.examples is not None
        assert task.tower
        if isinstance(held, VisionExamples):
            inputs = partial(task.tower.inputs, held.pictures, True)
            held = replace(held, inputs=inputs, like=task.examples.like)
        return replace(data, task=task, examples=task.examples, held_out=held)

    def with_tower(
        self, examples: VisionExamples, runner: Runner, say: Say, keeps: bool
    ) -> "VisionLanguage":
        tower = Tower(runner, largest_size(examples), say)
        if (like := tower.like(examples.pictures)) is None:
            raise UsageError(
                "This model takes its images in another way than as tokens among the text, so its "
                "tower cannot be run apart. Train it with --train-towers, or from Python."
            )
        examples = replace(
            examples, inputs=partial(tower.inputs, examples.pictures, keeps), like=like
        )
        return replace(self, tower=tower, examples=examples, keeps_features=keeps)

    def forward_passes(self, runner: Runner) -> ForwardPasses:
        assert self.examples is not None
        if self.tower is None:
            return PixelPasses(self, runner, self.examples)
        return TowerPasses(self, runner, self.tower.on(runner), self.examples, self.keeps_features)

    def unpadded(self, model: Any, data: TaskData, has_weights: bool) -> Unpadded | str | None:
        return None

    def loss_function(self, precision: str, smoothing: float | None = None) -> LossFunction:
        return in_precision(precision, _loss)

    def previews(self, examples: Dataset) -> Iterator[ExamplePreview]:
        assert isinstance(examples, VisionExamples)
        for record in map(examples.__getitem__, range(len(examples))):
            yield ExamplePreview(
                record["ids"], examples.labels_of(record).tolist(), sum(record["marks"])
            )

    def check_for_inference(self, model: LoadedModel) -> None:
        return

    def evaluator(self, model: LoadedModel, options: EvalOptions, say: Say) -> Evaluates:
        data = DataFiles.at(options.data, options.reading, held_out=True)
        pictures, encoder = vision_inputs.readers_of(
            model, options, options.max_length or model.usage.get("max_length")
        )
        examples, summary = read_vision(
            data, fields_for(model, options, data), pictures, encoder, options.limit
        )
        say(f"Data: {summary}")
        runner = model.runner(self, examples.highest_id())
        with refusing(model.resources, "model"):
            task = self.with_tower(examples, runner, say, keeps=options.generate)
            task.forward_passes(runner).plan()
        assert task.examples is not None
        return evaluator_for(task, model, task.examples, options, runner)

    def answers(self, model: LoadedModel, examples: Any, most_tokens: int) -> Iterator[Answered]:
        """The prompts' features are made already if the tower is this model's."""
        tokenizer, store = examples.pictures.tokenizer, RecordStore(model.resources.scratch)
        for row in range(len(examples)):
            record, (ids, _) = examples[row], examples.last_answer(row)
            by_token = {name: own[: len(ids)] for name, own in record["by_token"].items()}
            store.add(record | {"ids": ids, "by_token": by_token}, 0, ids)
        prompts = VisionExamples(store, examples.pictures, examples.inputs, examples.like)
        for row, (tokens, _) in enumerate(
            self._generated(model, prompts, most_tokens, Sampling(), 0)
        ):
            parts = (*examples.last_answer(row), [*tokens])
            yield Answered(*(tokenizer.decode(ids, skip_special_tokens=True) for ids in parts))

    def predict(self, model: LoadedModel, options: PredictOptions, say: Say) -> Iterator[Answer]:
        sampling, seed = sampling_for(options, say)
        pictures, encoder = vision_inputs.readers_of(model, options, None)
        store = RecordStore(options.scratch)
        assert encoder.writer
        for prompt, cells, beside in vision_inputs.prompts_of(model, options, say):
            try:
                talk = image_rows.with_marks(with_system(prompt, options.system).talk, len(cells))
                record = pictures.record(
                    encoder.writer.question(talk), *pictures.add(cells, beside)
                )
            except RowError as error:
                raise UsageError(f"{prompt.place}: {error}") from None
            if len(record["ids"]) >= encoder.max_length:
                raise UsageError(
                    f"{prompt.place} has {len(record['ids']):,} tokens, and {model.name} takes "
                    f"{encoder.max_length:,} with its answer. Shorten it, or give fewer images."
                )
            store.add(
                record | {"input": prompt.text.replace(IMAGE_MARK, "<image>")}, 0, record["ids"]
            )
        made = self._generated(
            model, VisionExamples(store, pictures), options.max_new_tokens, sampling, seed
        )
        for row, (tokens, most) in enumerate(made):
            limit = "--max-new-tokens" if most == options.max_new_tokens else "the model's limit"
            yield Answer(store[row]["input"], pictures.tokenizer, [], tokens, most, limit)

    def _generated(
        self,
        model: LoadedModel,
        prompts: VisionExamples,
        most_tokens: int,
        sampling: Sampling,
        seed: int,
    ) -> Iterator[tuple[Iterator[int], int]]:
        runner, resources = model.runner(self, prompts.highest_id()), model.resources
        width = int(prompts.lengths().max())
        tokens = min(
            width + most_tokens, model_files.longest_input(model.config) or width + most_tokens
        )
        with refusing(resources, "--max-new-tokens"):
            if prompts.inputs is None:
                task = self.with_tower(prompts, runner, lambda _text: None, keeps=True)
                task.forward_passes(runner).plan()
                assert task.examples is not None
                prompts = task.examples
            if resources.device.is_host:
                loading.read_into_memory(
                    runner.model.get_decoder(), spare_bytes(resources.budget, resources.device) / 2
                )

            def inputs_of(prompt: Sequence[int]) -> Batch:
                assert prompts.inputs
                return prompts.inputs(prompts[prompt[0]])

            size = DecoderSize(len(prompts), width, tokens)
            decoder = DecoderWithImages(
                runner.model, size, inputs_of, [0], runner.precision, **resources.limits()
            )
        limits = [min(most_tokens, tokens - length) for length in prompts.lengths().tolist()]
        stops = stops_of(model, runner.model, prompts.pictures.tokenizer)
        requests = (Request([row], most) for row, most in enumerate(limits))
        yield from zip(generate(decoder, requests, stops, sampling, seed), limits, strict=True)


def _loss(model: Any, batch: Batch) -> Any:
    if vision.FEATURES in batch:
        return vision.call(model, batch, use_cache=False).loss
    return model(**batch, use_cache=False).loss
