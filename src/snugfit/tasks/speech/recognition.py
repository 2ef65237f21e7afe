"""The task as the registry knows it, which finds the kind of speech model."""

from abc import ABC
from collections.abc import Mapping
from typing import Any

from snugfit.tasks.base import TrainingRequest
from snugfit.tasks.speech.base import SpeechTask
from snugfit.tasks.speech.ctc import CtcRecognition, NewCtc
from snugfit.tasks.speech.whisper import WhisperRecognition


class SpeechRecognition(SpeechTask, ABC):
    model_class = WhisperRecognition.model_class

    @classmethod
    def suits(cls, config: Any) -> bool:
        return cls.of_model(config) is not None

    @classmethod
    def recognises(cls, request: TrainingRequest) -> bool:
        return cls.suits(request.config)

    @classmethod
    def of_model(cls, config: Any) -> SpeechTask | None:
        if WhisperRecognition.suits(config):
            return WhisperRecognition()
        return CtcRecognition() if CtcRecognition.suits(config) else None

    @classmethod
    def from_usage(cls, usage: Mapping[str, Any]) -> SpeechTask:
        if usage.get("layout") == WhisperRecognition.layout:
            return WhisperRecognition(usage.get("language"))
        return NewCtc(letters=usage["letters"]) if "letters" in usage else CtcRecognition()
