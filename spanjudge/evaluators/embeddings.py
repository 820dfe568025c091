"""Embedding models that run in this process, through the fastembed extra."""

import threading
import time
from importlib.util import find_spec
from typing import Any

from spanjudge.evaluators.result import EvaluationError

LOCAL_MODEL = "Xenova/all-MiniLM-L6-v2"
LOAD_AGAIN_AFTER_S = 600  # a download takes 12 s to fail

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
    return TextEmbedding(name)
