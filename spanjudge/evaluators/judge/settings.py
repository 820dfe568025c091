"""A judge's settings, and the providers that are known by name."""

import os
from dataclasses import dataclass
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, field_validator, model_validator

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

    @field_validator("api_key_env")
    @classmethod
    def _variable_name(cls, name: str | None) -> str | None:
        if name is not None and not name.isidentifier():
            raise ValueError("should be the name of the environment variable that holds the key, not the key")
        return name

    @model_validator(mode="after")
    def _params_leave_the_request_to_us(self) -> Self:
        if taken := self.params.keys() & {"model", "messages", "response_format", "stream", "n"}:
            raise ValueError(f"params cannot set {min(taken)!r}")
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
    def key_variable(self) -> str:
        return self.api_key_env or PROVIDERS[self.provider].api_key_env

    def url(self) -> str | None:
        """The address to call: the stated one, else the environment's, else the provider's."""
        provider = PROVIDERS[self.provider]
        url = self.base_url or os.environ.get(provider.base_url_env) or provider.base_url
        if url and self.provider == "azure" and not urlsplit(url).path.strip("/"):
            return f"{url.rstrip('/')}/openai/v1"
        return url

    def lacks_key(self) -> bool:
        """Whether it needs a key that the environment does not have. A server of the user's own may need none."""
        provider, url = PROVIDERS[self.provider], self.url() or ""
        host, usual = is_http_url(url) and urlsplit(url).hostname, urlsplit(provider.base_url or "").hostname
        needs_key = self.api_key_env or (not provider.is_local and (self.provider == "azure" or host == usual))
        return bool(needs_key) and not os.environ.get(self.key_variable, "").strip()


def is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
