"""Opens what prepares a model's images. None of it needs torchvision."""

from typing import Any

import transformers
from transformers.models.auto.video_processing_auto import AutoVideoProcessor
from transformers.video_processing_utils import VideoProcessorMixin

from snugfit.models.model_files import Source, opening
from snugfit.patching import method_replaced


def load_image_processor(source: Source, size: int | None = None) -> Any:
    """Use the Pillow backend, so that the pixels are the same with or without torchvision."""
    with opening(source, "image processor"):
        processor = transformers.AutoImageProcessor.from_pretrained(
            source.name, backend="pil", **source.options
        )
        if size is None:
            return processor
        settings, square = processor.to_dict(), {"height": size, "width": size}
        if settings.get("do_center_crop") and settings.get("crop_size"):
            scale = size / settings["crop_size"]["height"]
            sides = {name: round(side * scale) for name, side in settings["size"].items() if side}
            return type(processor).from_dict(settings | {"size": sides, "crop_size": square})
        sides = {"shortest_edge": size} if settings.get("crop_pct") else square
        return type(processor).from_dict(settings | {"size": sides})


def load_processor(source: Source) -> Any:
    """The processor of a model's images and text, by Pillow too. It cannot take videos."""
    owner, check = transformers.ProcessorMixin, "check_argument_for_proper_class"
    usual = getattr(owner, check)

    def checked(processor: Any, name: str, part: Any) -> Any:
        return None if isinstance(part, _UnusedVideoProcessor) else usual(processor, name, part)

    def stand_in(*_args: Any, processor_config: Any = None, **_kwargs: Any) -> Any:
        read = VideoProcessorMixin.get_video_processor_dict
        return _UnusedVideoProcessor(processor_config or read(source.name, **source.options)[0])

    with (
        opening(source, "processor"),
        method_replaced(AutoVideoProcessor, "from_pretrained", stand_in),
        method_replaced(owner, check, checked),
    ):
        return transformers.AutoProcessor.from_pretrained(
            source.name, backend="pil", **source.options
        )


class _UnusedVideoProcessor(VideoProcessorMixin):
    """Videos have no Pillow backend. This only keeps their settings, for a result to save."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self._settings = settings

    def to_dict(self) -> dict[str, Any]:
        return dict(self._settings)
