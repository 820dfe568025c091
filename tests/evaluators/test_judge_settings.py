"""Where a judge's requests go, and with which key and headers."""

import ssl
import subprocess

import pytest

from spanjudge import LLM, CoherenceEvaluator, OpenAIModel, UsageError
from tests.judge_server import JudgeServer, error

RECORD = {"output": "text"}


def sent(server, judge):
    CoherenceEvaluator(judge).evaluate(RECORD)
    return server.requests[-1]


def test_a_missing_key_is_explained_at_the_first_call(server, monkeypatch):
    monkeypatch.delenv("TEST_JUDGE_KEY", raising=False)

    [failed] = CoherenceEvaluator(server.judge(api_key_env="TEST_JUDGE_KEY")).evaluate_many([RECORD])

    assert (failed.waiting, server.calls) == (True, 0)
    assert "set the environment variable TEST_JUDGE_KEY" in failed.error


def test_providers_are_presets_of_an_address_and_a_key_variable(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "for-azure")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.url.removesuffix("v1"))

    requests = [sent(server, judge) for judge in (OpenAIModel(), server.judge(), LLM("azure", "deployment"))]

    assert [(request.path, request.headers["authorization"]) for request in requests] == [
        ("/v1/chat/completions", "Bearer for-openai"),
        ("/v1/chat/completions", "Bearer for-openai"),
        ("/openai/v1/chat/completions", "Bearer for-azure"),
    ]
    with pytest.raises(UsageError, match="did you mean 'anthropic'"):
        LLM("antropic", "m")
    with pytest.raises(UsageError, match="base_ulr: unknown key; did you mean 'base_url'"):
        OpenAIModel(base_ulr=server.url)


@pytest.mark.parametrize("provider", ["openai", "anthropic", "vllm"])
def test_a_providers_key_goes_to_no_other_address_unless_it_is_named(server, monkeypatch, provider):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv(variable := f"{provider.upper()}_API_KEY", "private-key")
    monkeypatch.setenv("OPENAI_ORG_ID", "private-organization")

    assert "private" not in str(sent(server, server.judge(provider=provider)).headers)
    assert sent(server, server.judge(api_key_env=variable)).headers["authorization"] == "Bearer private-key"
    server.respond = error(401)
    assert "api_key_env" in CoherenceEvaluator(server.judge(provider=provider)).evaluate_many([RECORD])[0].error


@pytest.mark.parametrize(
    "address",
    ["/", "/openai/deployments/prod", "/openai/deployments/prod/", "/openai/deployments/prod/chat/completions"],
)
def test_an_azure_address_keeps_its_api_version(server, address):
    url = f"{server.url.removesuffix('/v1')}{address}?api-version=2024-10-21"

    request = sent(server, LLM("azure", "prod", base_url=url, api_key="key"))

    assert request.path == "/openai/deployments/prod/chat/completions?api-version=2024-10-21"
    assert request.headers["api-key"] == "key"


def test_headers_and_a_query_are_sent_and_a_refused_header_is_not_repeated(server, monkeypatch):
    monkeypatch.setenv("GATEWAY", "authorization=Basic%20c2VjcmV0+cw==, X-Key=a-secret-value")
    judge = server.judge(headers={"X-Team": "search"}, headers_env="GATEWAY", query={"tenant": "a b"})

    request = sent(server, judge)
    server.respond = error(401, "No such key: a-secret-value")

    assert request.path == "/v1/chat/completions?tenant=a+b"
    assert [request.headers[name] for name in ("x-team", "authorization")] == ["search", "Basic c2VjcmV0+cw=="]
    assert "secret" not in repr(CoherenceEvaluator(judge).evaluate_many([RECORD]))


def test_a_private_authority_is_trusted_through_requests_ca_bundle(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)

    with JudgeServer(tls=tls) as server:
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "missing.pem"))
        assert "cannot read the CA bundle" in CoherenceEvaluator(server.judge()).evaluate_many([RECORD])[0].error
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
        assert CoherenceEvaluator(server.judge()).evaluate(RECORD).score == 1
