"""A judge's settings, and the providers that are known by name."""

import os
import re
from dataclasses import dataclass
from typing import Annotated, Any, Self
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from spanjudge.durations import Seconds
from spanjudge.errors import suggestion
from spanjudge.yaml_files import Section


@dataclass(frozen=True)
class Provider:
    base_url: str | None
    api_key_env: str
    base_url_env: str = ""
    is_local: bool = False


PROVIDERS = {
    "openai": Provider("https://api.openai.com/v1", "OPENAI_API_KEY", "OPENAI_BASE_URL"),
    "azure": Provider(None, "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT"),
    "anthropic": Provider("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY"),
    "gemini": Provider("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    "ollama": Provider("http://localhost:11434/v1", "OLLAMA_API_KEY", is_local=True),
    "vllm": Provider("http://localhost:8000/v1", "VLLM_API_KEY", is_local=True),
}

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Limits(Section):
    """Ceilings. Below them the judge finds the provider's rate by itself."""

    concurrency: int = Field(default=256, ge=1, le=1_000)
    requests_per_minute: Positive | None = None
    tokens_per_minute: Positive | None = None


class Price(Section):
    """USD per million tokens."""

    input: NotNegative
    output: NotNegative = 0


class JudgeSpec(Section):
    """An entry under `judges:`."""

    model: str = Field(min_length=1)
    provider: str = "openai"
    base_url: str | None = None
    api_key_env: str | None = None
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    headers_env: str | None = None  # names a variable that holds `key=value,key=value`, as OpenTelemetry's own do
    query: dict[str, Annotated[str, BeforeValidator(str)]] = Field(default_factory=dict)  # a version may be a number
    limits: Limits = Field(default_factory=Limits)
    price: Price | None = None
    timeout: Annotated[Seconds, Field(gt=0)] = 120
    temperature: NotNegative | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    params: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("provider")
    @classmethod
    def _known_provider(cls, provider: str) -> str:
        provider = {"google": "gemini", "azure_openai": "azure"}.get(provider.lower(), provider.lower())
        if provider not in PROVIDERS:
            raise ValueError(f"unknown provider (any other needs only a base_url){suggestion(provider, PROVIDERS)}")
        return provider

    @field_validator("base_url")
    @classmethod
    def _http_url(cls, url: str | None) -> str | None:
        if url is not None and not is_http_url(url):
            raise ValueError("should be an http or https address, such as http://localhost:8000/v1")
        return url

    @field_validator("api_key_env", "headers_env")
    @classmethod
    def _variable_name(cls, name: str | None) -> str | None:
        if name is not None and not name.isidentifier():
            raise ValueError("should be the name of the environment variable that holds the key, not the key")
        return name

    @model_validator(mode="after")
    def _params_leave_the_request_to_us(self) -> Self:
        if taken := self.params.keys() & {"model", "messages", "response_format", "stream", "n"}:
            raise ValueError(f"params cannot set {min(taken)!r}")
        for name in ("max_tokens", "max_completion_tokens"):
            if (tokens := self.params.get(name)) is not None and not (type(tokens) is int and tokens > 0):
                raise ValueError(f"params.{name} should be a number of tokens, or null to send none")
        return self

    @property
    def timeout_s(self) -> float:
        return self.timeout

    @property
    def model_settings(self) -> dict[str, Any]:
        """What is sent with every prompt: only what the user set."""
        named = {"temperature": self.temperature, "max_tokens": self.max_tokens}
        return {"model": self.model, **{key: value for key, value in named.items() if value is not None}, **self.params}

    @property
    def key_variable(self) -> str | None:
        """Where the key is read from. A provider's own key goes to no address but the provider's."""
        provider = PROVIDERS[self.provider]
        usual = (provider.base_url, os.environ.get(provider.base_url_env))
        is_usual = not self.base_url or any(url and _origin(url) == _origin(self.base_url) for url in usual)
        return self.api_key_env or (provider.api_key_env if is_usual else None)

    def key_advice(self) -> str:
        if self.key_variable:
            return f"set the environment variable {self.key_variable}"
        return "name the variable that holds the key for this base_url in api_key_env"

    def url(self) -> str | None:
        """The address to call, with its query: the stated one, else the environment's, else the provider's."""
        provider = PROVIDERS[self.provider]
        url = self.base_url or os.environ.get(provider.base_url_env) or provider.base_url
        if not url or not is_http_url(url):
            return url
        parts = urlsplit(url)
        query = dict(parse_qsl(parts.query, keep_blank_values=True)) | self.query
        path = re.sub(r"/(chat/completions|embeddings)/?$", "", parts.path)  # Consoles show the whole address.
        if self.provider == "azure" and path.strip("/") in ("", "openai"):
            is_dated = query.get("api-version", "")[:1].isdigit()
            path = f"/openai/deployments/{quote(self.model, safe='')}" if is_dated else "/openai/v1"
        return parts._replace(path=path, query=urlencode(query)).geturl()

    def lacks_key(self) -> bool:
        """Whether it needs a key that the environment does not have. A server of the user's own may need none."""
        provider = PROVIDERS[self.provider]
        is_hosted = self.provider == "azure" or _origin(self.url() or "") == _origin(provider.base_url or "")
        needs_key = self.api_key_env or (is_hosted and not (provider.is_local or self.headers or self.headers_env))
        return bool(needs_key) and not os.environ.get(self.key_variable or "", "").strip()


def parse_headers(text: str) -> dict[str, str]:
    """Read `key=value,key=value`, the form of OpenTelemetry's variables."""
    pairs = (pair.partition("=") for pair in text.split(","))
    return {key.strip(): unquote(value.strip()) for key, _, value in pairs if key.strip()}


def _origin(url: str) -> tuple[str, str | None, int] | None:
    if not is_http_url(url):
        return None
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
