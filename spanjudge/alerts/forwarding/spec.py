"""The `forward` section of the config."""

from urllib.parse import urlsplit

from spanjudge.alerts.posting import SecretUrl, from_environment
from spanjudge.evaluators.judge.settings import parse_headers
from spanjudge.yaml_files import Section


class ForwardSpec(Section):
    """Where to export results, over OTLP/HTTP."""

    endpoint: SecretUrl
    headers_env: str | None = None  # names a variable that holds `key=value,key=value`, as OpenTelemetry's own do

    @property
    def url(self) -> str:
        parts = urlsplit(self.endpoint.get_secret_value())
        return parts._replace(path=parts.path.rstrip("/").removesuffix("/v1/logs") + "/v1/logs").geturl()

    def headers(self) -> dict[str, str]:
        given = parse_headers(from_environment(self.headers_env)) if self.headers_env else {}
        return given | {"Content-Type": "application/x-protobuf"}
