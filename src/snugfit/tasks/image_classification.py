"""The task of giving an image one class."""

from snugfit.data.dataset_files import has_images
from snugfit.inference.loaded_model import LoadedModel
from snugfit.tasks.base import TrainingRequest
from snugfit.tasks.classifier import Classifier, unsupported_scores
from snugfit.tasks.classifier_inputs import ImageReader, ReaderSetup
from snugfit.tasks.text_classification import TextClassification


class ImageClassification(Classifier):
    name, model_class = "image-classification", "AutoModelForImageClassification"
    pipeline_tag = "image-classification"
    data_description = "a folder of images for each class"
    options = frozenset({"image_size", "labels", "label_smoothing", "top_k"})
    batch_size, calibration_limit = 16, 32
    trains_in_full, has_tokens = True, False

    @classmethod
    def reader(cls, setup: ReaderSetup) -> ImageReader:
        return ImageReader(setup)

    @classmethod
    def recognises(cls, request: TrainingRequest) -> bool:
        path, config = request.options.data, request.config
        only_sees = cls.suits(config) and not TextClassification.suits(config)
        return (only_sees and (path is None or path.is_dir())) or bool(path and has_images(path))

    def check_for_inference(self, model: LoadedModel) -> None:
        if len(self.labels) < 2 or model.config.problem_type not in (None, self.problem_type):
            raise unsupported_scores(model)
