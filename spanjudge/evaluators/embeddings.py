"""Embedding models that run in this process, through the fastembed extra."""

import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

from spanjudge.evaluators.result import EvaluationError

LOCAL_MODEL = "Xenova/all-MiniLM-L6-v2"
LOAD_AGAIN_AFTER_S = 600  # a download takes 12 s to fail
TEXTS_PER_TASK = 512  # fastembed sorts them by length, so that its batches have little padding
MOST_THREADS = 8

_loading = threading.Lock()
_models: dict[str, Any] = {}
_failures: dict[str, tuple[float, str]] = {}  # until when each stands, and its cause


def can_embed_locally() -> bool:
    return find_spec("fastembed") is not None


def local_model(name: str = LOCAL_MODEL) -> Any:
    """A fastembed model, downloaded on first use. Raises EvaluationError if it cannot be had."""
    with _loading:
        if name not in _models and (name not in _failures or _failures[name][0] < time.monotonic()):
            try:
                _models[name] = _load(name)
            except Exception as error:
                _failures[name] = time.monotonic() + LOAD_AGAIN_AFTER_S, str(error)
    if name not in _models:
        raise EvaluationError(f"cannot load the embedding model {name}: {_failures[name][1]}", retryable=True)
    return _models[name]


def _load(name: str) -> Any:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    if name == LOCAL_MODEL and name not in [each["model"] for each in TextEmbedding.list_supported_models()]:
        in_int8 = "onnx/model_quantized.onnx"
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384, model_file=in_int8)
    return TextEmbedding(name, threads=1 if name == LOCAL_MODEL else None)  # so small a model gains little from more


def embed_locally(texts: Sequence[str]) -> list[Any]:
    """With the default model, on several cores. It reads each text up to its token limit."""
    model = local_model()
    parts = [texts[start : start + TEXTS_PER_TASK] for start in range(0, len(texts), TEXTS_PER_TASK)]

    def embed(part: Sequence[str]) -> list[Any]:
        return list(model.embed(part, batch_size=32))

    if len(parts) == 1:
        return embed(texts)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as threads:
        return [vector for part in threads.map(embed, parts) for vector in part]
