"""The four models: what each is given, how its results are judged, and what is timed."""

import io
import re
import subprocess
import wave
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from numpy.typing import NDArray

Batch = dict[str, torch.Tensor]
Model = Any

GENERATED_TOKENS = 32


class Subject(ABC):
    repository: str
    model_class: Any
    unit = "tokens"
    """The matrices that the checkpoint has as `[in, out]`."""
    calibration_batches: int
    judged_batches: int

    def __init__(self) -> None:
        self.name = self.repository.partition("/")[2]
        files = ["*.json", "*.txt", "*.model", "model.safetensors"]
        self.folder = snapshot_download(
            self.repository, allow_patterns=files, ignore_patterns="onnx/*"
        )
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(self.folder)
        self.exact: Model = self.model_class.from_pretrained(self.folder, dtype=torch.float32)

    @abstractmethod
    def batches(self, text: str) -> Iterator[Batch]:
        """A decoder's inputs are the f32 model's own answer, so that all contenders get the same."""

    @abstractmethod
    def work(self, model: Model, batch: Batch) -> int:
        """What is timed. It gives how many of `unit` it made."""

    def outputs(self, model: Model, batch: Batch) -> torch.Tensor:
        logits: torch.Tensor = model(**batch).logits[0]
        return logits.log_softmax(-1)

    def divergences(self, exact: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        """The KL divergence at each token."""
        return (exact.exp() * (exact - other)).sum(-1)


def sentences(text: str) -> list[str]:
    return re.split(r"(?<=[.!?]) ", " ".join(text.split()))


def generate(model: Model, inputs: torch.Tensor, **options: Any) -> int:
    tokens = GENERATED_TOKENS
    model.generate(inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, **options)
    return tokens


class Gpt2(Subject):
    repository = "openai-community/gpt2"
    model_class = transformers.AutoModelForCausalLM
    calibration_batches = 16
    judged_batches = 8

    def batches(self, text: str) -> Iterator[Batch]:
        tokens = self.tokenizer(text, return_tensors="pt").input_ids
        return ({"input_ids": window} for window in tokens.split(512, dim=1))

    def work(self, model: Model, batch: Batch) -> int:
        return generate(model, batch["input_ids"][:, :8], pad_token_id=self.tokenizer.eos_token_id)


class T5(Subject):
    repository = "google-t5/t5-small"
    model_class = transformers.AutoModelForSeq2SeqLM
    calibration_batches = 128
    judged_batches = 64

    def batches(self, text: str) -> Iterator[Batch]:
        for sentence in sentences(text):
            task = self.tokenizer(f"translate English to German: {sentence}", return_tensors="pt")
            answer = self.exact.generate(task.input_ids, max_new_tokens=96, do_sample=False)
            yield {"input_ids": task.input_ids, "decoder_input_ids": answer[:, :-1]}

    def work(self, model: Model, batch: Batch) -> int:
        return generate(model, batch["input_ids"])


class Whisper(Subject):
    repository = "openai/whisper-tiny"
    model_class = transformers.AutoModelForSpeechSeq2Seq
    calibration_batches = 32
    judged_batches = 24

    def batches(self, text: str) -> Iterator[Batch]:
        extract: Any = transformers.WhisperFeatureExtractor.from_pretrained(self.folder)
        words = text.split()
        # So many take about twenty seconds to say.
        for start in range(0, len(words), 60):
            audio = speak(" ".join(words[start : start + 60]), extract.sampling_rate)
            heard = extract(audio, sampling_rate=extract.sampling_rate, return_tensors="pt")
            answer = self.exact.generate(
                heard.input_features,
                language="en",
                max_new_tokens=128,
                return_dict_in_generate=True,
            ).sequences
            yield {"input_features": heard.input_features, "decoder_input_ids": answer[:, :-1]}

    def work(self, model: Model, batch: Batch) -> int:
        return generate(model, batch["input_features"], language="en")


def speak(text: str, rate: int) -> NDArray[np.float64]:
    command = ["espeak-ng", "--stdout", "--stdin"]
    spoken = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    with wave.open(io.BytesIO(spoken.stdout)) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / 32768
        length = len(samples) * rate // sound.getframerate()
    return np.fft.irfft(np.fft.rfft(samples, norm="forward"), length, norm="forward")


class MiniLm(Subject):
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    model_class = transformers.AutoModel
    unit = "sentences"
    calibration_batches = 256
    judged_batches = 128

    def batches(self, text: str) -> Iterator[Batch]:
        for sentence in sentences(text):
            yield dict(self.tokenizer(sentence, truncation=True, return_tensors="pt"))

    def work(self, model: Model, batch: Batch) -> int:
        calls = 16
        for _ in range(calls):
            model(**batch)
        return calls

    def outputs(self, model: Model, batch: Batch) -> torch.Tensor:
        return torch.nn.functional.normalize(model(**batch).last_hidden_state.mean(1).double())

    def divergences(self, exact: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        """One less the cosine of the sentence's embeddings."""
        return 1 - (exact * other).sum(-1)


SUBJECTS: dict[str, type[Subject]] = {
    "gpt2": Gpt2,
    "t5-small": T5,
    "whisper-tiny": Whisper,
    "all-MiniLM-L6-v2": MiniLm,
}
