"""Who gets in, on both ports of a real server."""

import asyncio
import base64
import json
import logging
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from urllib.parse import quote

import grpc
import pytest
import requests
import uvloop
from google.rpc import code_pb2, status_pb2
from starlette.responses import PlainTextResponse

from spanjudge import SpanjudgeError, Store
from spanjudge.collector.grpc_receiver import SERVICES
from spanjudge.server.http_server import serving_http
from spanjudge.server.tokens import Tokens
from spanjudge.web.access.login import COOKIE
from spanjudge.web.access.logins import LOGIN_LASTS_S, Logins
from tests.judge_server import error
from tests.otlp import request, span
from tests.project import Project
from tests.scheduler.configs import GROUNDED, answer, configure
from tests.server import eventually

TOKENS = {right: f"{right}-4f9c2e71a6d0" for right in ("ingest", "read", "annotate", "admin")}
PROTOBUF = {"Content-Type": "application/x-protobuf"}
BROWSER = {"Accept": "text/html,*/*"}
LISTED = "https://app.example.com"
LOOPBACK = ("--http", "127.0.0.1:0", "--grpc", "127.0.0.1:0")


@contextmanager
def serving(folder, spec, env):
    with closing(Project(folder)) as project:
        project.configure(json.dumps({"server": spec}))
        yield project.serve(env={"SPANJUDGE_DATA": ".spanjudge", "SPANJUDGE_CONFIG": "spanjudge.yaml"} | env)


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    spec = {"tokens": {right: right.upper() for right in ("ingest", "read", "annotate")}, "cors_origins": [LISTED]}
    env = {right.upper(): f"{token}\n" for right, token in TOKENS.items()} | {"SPANJUDGE_TOKEN": TOKENS["admin"]}
    with serving(tmp_path_factory.mktemp("locked"), spec, env) as server:
        yield server


@pytest.fixture(scope="module")
def tokenless(tmp_path_factory):
    spec = {"hosts": ["Traces.Internal"], "max_request_mib": 1}
    with serving(tmp_path_factory.mktemp("tokenless"), spec, {"SPANJUDGE_TOKEN": ""}) as server:
        yield server


def bearer(right):
    return {"Authorization": f"Bearer {TOKENS[right]}"}


def ask(server, method, path, headers=None, **options):
    return requests.request(method, server.url + path, headers=headers, allow_redirects=False, **options)


def call(server, body, authorization=None, credentials=None):
    address = f"127.0.0.1:{server.grpc_port}"
    with grpc.secure_channel(address, credentials) if credentials else grpc.insecure_channel(address) as channel:
        try:
            metadata = [("authorization", authorization)] if authorization else []
            channel.unary_unary(f"/{SERVICES['spans']}/Export")(body, metadata=metadata)
        except grpc.RpcError as refusal:
            return refusal.code().name
    return "OK"


def log_in(server, right):
    return {"Cookie": f"{COOKIE}={ask(server, 'POST', '/login', data={'token': TOKENS[right]}).cookies[COOKIE]}"}


@pytest.mark.parametrize(
    ("method", "path", "allowed"),
    [
        *(("POST", path, "ingest admin") for path in ("/v1/traces", "/v1/logs", "/api/public/otel/v1/traces")),
        *(("GET", path, "read annotate admin") for path in ("/", "/metrics", "/v1/traces", "/v1/openapi.json", "/new")),
        *(("POST", path, "annotate admin") for path in ("/v1/span_annotations", "/v1/annotations")),
        *(("POST", path, "admin") for path in ("/new", "/review/x", "/static/app.css", "/v1/traces/x")),
        *((method, "/v1/annotations", "admin") for method in ("PUT", "PATCH")),
        ("DELETE", "/v1/annotations", "annotate admin"),
    ],
)
def test_each_request_needs_its_right(locked, method, path, allowed):
    statuses = {right: ask(locked, method, path, bearer(right)).status_code for right in TOKENS}

    assert [right for right, status in statuses.items() if status != 403] == allowed.split()
    assert 401 not in statuses.values()
    assert ask(locked, method, path).status_code == 401


def test_only_health_styles_and_the_login_page_are_open(locked):
    assert [ask(locked, "GET", path).status_code for path in ("/healthz", "/login")] == [200, 200]
    assert ask(locked, "GET", "/static/none.css").status_code == 404
    assert locked.request("GET", "/static/../v1/openapi.json")[0] == 404


@pytest.mark.parametrize(
    "value", ["Bearer", "Bearer wrong", "Bearer admin", TOKENS["admin"], "Basic !", "Basic é", "Bearer é", "Basic Og=="]
)
def test_what_is_not_a_token_is_refused_with_a_status_that_exporters_can_read(locked, value):
    refused = ask(locked, "POST", "/v1/traces", PROTOBUF | {"Authorization": value}, data=request(span()))

    assert (refused.status_code, refused.headers["www-authenticate"]) == (401, "Bearer")
    assert status_pb2.Status.FromString(refused.content).code == code_pb2.UNAUTHENTICATED


def test_a_json_sender_is_refused_in_json(locked):
    assert ask(locked, "POST", "/v1/logs", bearer("read"), json={}).json()["code"] == code_pb2.PERMISSION_DENIED


def test_the_token_may_be_the_password_of_basic_auth(locked):
    basic = "Basic " + base64.b64encode(f"pk-lf-1:{TOKENS['ingest']}".encode()).decode()
    sent = ask(locked, "POST", "/api/public/otel/v1/traces", PROTOBUF | {"Authorization": basic}, data=request(span()))

    assert (sent.status_code, call(locked, request(span()), basic)) == (200, "OK")


def test_grpc_takes_the_same_tokens(locked):
    values = [None, "Bearer wrong", *(f"bearer {TOKENS[right]}" for right in ("read", "ingest", "admin"))]
    outcomes = [call(locked, request(span()), value) for value in values]

    assert outcomes == ["UNAUTHENTICATED", "UNAUTHENTICATED", "PERMISSION_DENIED", "OK", "OK"]


def test_a_browser_is_sent_to_log_in_and_back(locked):
    wanted = "/v1/openapi.json?where=kind%3D%27LLM%27&a=b"
    form = ask(locked, "GET", wanted, BROWSER).headers["location"]
    assert f'action="{form}"' in ask(locked, "GET", form).text

    for token, status in [("wrong", 401), ("x" * 20_000, 401), (TOKENS["ingest"], 403)]:
        refused = ask(locked, "POST", form, data={"token": token})
        assert (refused.status_code, 'class="error"' in refused.text, len(refused.cookies)) == (status, True, 0)

    done = ask(locked, "POST", form, {"Origin": locked.url}, data={"token": f" {TOKENS['read']} "})
    assert done.headers["location"] == wanted
    assert {"HttpOnly", "SameSite=lax"} <= set(done.headers["set-cookie"].split("; "))
    assert TOKENS["read"] not in done.headers["set-cookie"]
    assert ask(locked, "GET", wanted, BROWSER, cookies=done.cookies).status_code == 200
    assert ask(locked, "POST", "/review/x", cookies=done.cookies).status_code == 403


@pytest.mark.parametrize("wanted", ["//example.com", "/\\example.com", "/\t/example.com", "https://example.com", ""])
def test_a_login_leads_only_to_this_server(locked, wanted):
    done = ask(locked, "POST", f"/login?next={quote(wanted)}", data={"token": TOKENS["read"]})

    assert done.headers["location"] == "/"


def test_a_login_outlasts_a_restart_until_it_expires_or_is_ended_or_its_token_changes(tmp_path, monkeypatch):
    def restarted(token=TOKENS["admin"], after_s=0):
        monkeypatch.setenv("SPANJUDGE_TOKEN", token)
        return Logins(tmp_path / "logins.json", Tokens({}), lambda: time.time() + after_s)

    kept, ended = (restarted().begin(TOKENS["admin"].encode()) for _ in range(2))
    restarted().end(ended)
    cookies = [kept, ended, f"9{kept}", TOKENS["admin"], "é.é", ""]

    assert [cookie for cookie in cookies if restarted().rights(cookie)] == [kept]
    assert not restarted(after_s=LOGIN_LASTS_S).rights(kept)
    assert not restarted(TOKENS["read"]).rights(kept)
    assert kept not in (tmp_path / "logins.json").read_text()


def test_wrong_tokens_are_slowed_and_logged_and_a_right_one_does_not_wait_behind_them(monkeypatch, caplog):
    monkeypatch.setenv("SPANJUDGE_TOKEN", TOKENS["admin"])
    monkeypatch.setattr(logging.getLogger("spanjudge"), "handlers", [caplog.handler])
    tokens = Tokens({})

    async def main():
        guesses = [asyncio.create_task(tokens.header_rights(f"Bearer {n}", "127.0.0.1")) for n in range(300)]
        await asyncio.sleep(0)
        assert "admin" in await tokens.header_rights(f"Bearer {TOKENS['admin']}", "127.0.0.1")
        await asyncio.sleep(0)
        return sum(guess.done() for guess in guesses)

    assert 10 <= asyncio.run(main()) < 50
    assert "a wrong token came from 127.0.0.1" in caplog.text


def test_no_other_site_can_act_as_whoever_is_logged_in(locked):
    cookie = log_in(locked, "admin")

    def status(origin, **more):
        return ask(locked, "POST", "/v1/traces", cookie | {"Origin": origin} | more, json={}).status_code

    assert [status(origin) for origin in (locked.url, "http://127.0.0.1:1", "null", LISTED)] == [200, 403, 403, 401]
    assert status("https://proxy.example.com", **{"Sec-Fetch-Site": "same-origin"}) == 200


@pytest.mark.parametrize("path", ["/", "/monitors", "/no-such-page"])
def test_pages_have_a_log_out_button_only_when_there_are_tokens(locked, tokenless, path):
    assert 'action="/logout"' in ask(locked, "GET", path, BROWSER | log_in(locked, "read")).text
    assert 'action="/logout"' not in ask(tokenless, "GET", path, BROWSER).text


def test_logging_out_ends_the_login_and_may_be_done_twice(locked):
    with requests.Session() as browser:
        browser.headers.update(BROWSER | {"Origin": locked.url})
        assert browser.post(f"{locked.url}/login", {"token": TOKENS["read"]}).url == f"{locked.url}/"
        copied, other = {"Cookie": f"{COOKIE}={browser.cookies[COOKIE]}"}, log_in(locked, "read")
        assert ask(locked, "GET", "/traces", copied).headers["cache-control"] == "no-store"

        assert [browser.post(f"{locked.url}/logout").url for _ in range(2)] == [f"{locked.url}/login"] * 2
        assert browser.get(f"{locked.url}/v1/openapi.json", allow_redirects=False).status_code == 303
    assert [ask(locked, "GET", "/v1/openapi.json", cookie).status_code for cookie in (copied, other)] == [401, 200]


@pytest.mark.parametrize(("method", "origin"), [("POST", "https://example.com"), ("POST", LISTED), ("GET", None)])
def test_neither_another_site_nor_a_link_can_log_anyone_out(locked, method, origin):
    assert "set-cookie" not in ask(locked, method, "/logout", log_in(locked, "admin") | {"Origin": origin}).headers


def test_cors_is_for_listed_origins_only(locked, tokenless):
    def preflight(server, origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        answer = ask(server, "OPTIONS", "/v1/traces", {"Origin": origin} | asked)
        return answer.ok, answer.headers.get("access-control-allow-origin")

    sent = ask(locked, "POST", "/v1/traces", {"Origin": LISTED} | bearer("ingest"), json={})

    assert (sent.status_code, sent.headers["access-control-allow-origin"]) == (200, LISTED)
    assert preflight(locked, LISTED) == (True, LISTED)
    assert preflight(locked, f"{LISTED}.example.org") == preflight(tokenless, LISTED) == (False, None)
    assert ask(tokenless, "POST", "/v1/traces", {"Origin": LISTED}, json={}).status_code == 403


@pytest.mark.parametrize("path", ["/login", "/", "/no-such-page"])
def test_pages_run_no_inline_code_and_cannot_be_framed(locked, tokenless, path):
    for headers in (ask(server, "GET", path).headers for server in (locked, tokenless)):
        assert {"default-src 'self'", "frame-ancestors 'none'"} <= set(headers["content-security-policy"].split("; "))
        assert headers["x-content-type-options"] == "nosniff"


def test_without_tokens_the_server_answers_only_to_its_own_names(tokenless, locked):
    own = ["localhost", "LOCALHOST:4318", "127.0.0.1:1", "[::1]:4318", "[::1]", "traces.internal:443"]
    others = ["example.com", "localhost.example.com", "127.0.0.1.example.com:4318"]
    answered = [host for host in own + others if ask(tokenless, "GET", "/v1/openapi.json", {"Host": host}).ok]

    assert answered == own
    assert ask(locked, "GET", "/v1/openapi.json", {"Host": "example.com"} | bearer("read")).ok


def test_the_configured_size_limit_holds_on_both_ports_and_for_the_api(tokenless):
    large = request(span(input="x" * 600_000))

    assert tokenless.request("POST", "/v1/traces", large, PROTOBUF)[0] == 413
    assert tokenless.request("POST", "/v1/annotations", large)[0] == 413
    assert call(tokenless, large) == "RESOURCE_EXHAUSTED"
    assert tokenless.request("PUT", "/v1/traces")[0] == 405


def test_headers_without_end_are_cut_off(tokenless):
    sent_mib = 0
    with socket.create_connection(("127.0.0.1", tokenless.http_port)) as connection, suppress(ConnectionError):
        connection.sendall(b"GET / HTTP/1.1\r\nCookie: ")
        while sent_mib < 64:
            connection.sendall(b"x" * 2**20)
            sent_mib += 1

    assert sent_mib < 64


@pytest.mark.parametrize(("answered_before", "sent"), [(0, b""), (0, b"GET / HTTP/1.1\r\nHost: "), (2, b"\r\n")])
def test_headers_that_stall_are_cut_off_and_a_slow_answer_is_not(answered_before, sent):
    async def slow(scope, receive, send):
        await asyncio.sleep(0.7)
        await PlainTextResponse("late")(scope, receive, send)

    async def main():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            async with serving_http(slow, listener, None, header_timeout_s=0.5):
                reader, writer = await asyncio.open_connection(*listener.getsockname())
                with closing(writer):
                    for _ in range(answered_before):
                        writer.write(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
                        await reader.readuntil(b"late")
                    writer.write(sent)
                    return await asyncio.wait_for(reader.read(), 10)

    assert uvloop.run(main()) == b""


@pytest.mark.parametrize("option", ["--http", "--grpc"])
@pytest.mark.parametrize("host", ["0.0.0.0", "[::]"])
def test_an_address_that_others_can_reach_needs_a_token(project, option, host):
    with project.store.folder.lock("server"):  # so that not even a failure of this test binds the address
        said = project.cli("serve", *LOOPBACK, option, f"{host}:0", code=2).err

    assert "SPANJUDGE_TOKEN" in said


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"tokens": {"read": "UNSET_TOKEN"}}, "UNSET_TOKEN is not set"),
        ({"tokens": {"read": "EMPTY_TOKEN"}}, "EMPTY_TOKEN is not set, or is empty"),
        ({"tokens": {"read": "SHORT_TOKEN"}}, "SHORT_TOKEN is short enough to guess"),
        ({"tokens": {"read": "s3cret-by-mistake"}}, "server.tokens.read"),
        ({"tokens": {"write": "EMPTY_TOKEN"}}, "'ingest'"),
        ({"cors_origins": ["*"]}, "not an origin"),
        ({"hosts": ["http://example.com"]}, "not a host name"),
        ({"tls": {"cert": "none.pem", "key": "none.pem"}}, "cannot read"),
        ({"tls": {"cert": "spanjudge.yaml", "key": "spanjudge.yaml"}}, "not a PEM certificate"),
    ],
)
def test_a_mistake_in_the_server_section_stops_the_start(project, monkeypatch, spec, message):
    monkeypatch.setenv("EMPTY_TOKEN", " ")
    monkeypatch.setenv("SHORT_TOKEN", "s3cret")
    project.configure(json.dumps({"server": spec}))
    said = project.cli("serve", *LOOPBACK, code=2).err

    assert message in said
    assert "s3cret" not in said


def test_tls_covers_both_ports_and_turning_it_off_needs_a_restart(project, monkeypatch):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test -addext"
    subprocess.run([*make.split(), "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    project.configure("server: {query_timeout_s: 1, tls: {cert: cert.pem, key: key.pem}}")
    server = project.serve(env={"SPANJUDGE_TOKEN": TOKENS["admin"]})
    trusted, token = grpc.ssl_channel_credentials((project.path / "cert.pem").read_bytes()), bearer("admin")

    assert server.url.startswith("https:")
    assert server.request("POST", "/v1/traces", request(span()), PROTOBUF | token)[0] == 200
    assert call(server, request(span()), token["Authorization"], trusted) == "OK"
    assert call(server, request(span()), token["Authorization"]) == "UNAVAILABLE"
    done = ask(server, "POST", "/login", data={"token": TOKENS["admin"]}, verify="cert.pem")
    assert "Secure" in done.headers["set-cookie"]

    with pytest.raises(SpanjudgeError, match="certificate is not trusted"):
        Store(server.url, token=TOKENS["admin"]).sql("SELECT 1")
    monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
    with pytest.raises(SpanjudgeError, match="stopped after 1 s"):  # so it got there, and the time limit holds
        Store(server.url, token=TOKENS["admin"]).sql("SELECT max(hash(range)) FROM range(1000000000000)")

    project.configure("server: {}")
    eventually(lambda: "only after a restart" in server.log)


def test_tokens_keys_and_prompts_are_never_logged(project, judge):
    key, prompt, guess = "sk-key-7d1e55a0c3", "my-prompt-90b2", "guess-61c8"
    configure(project, GROUNDED, judge=judge, judge_options={"api_key_env": "JUDGE_KEY"})
    judge.respond = lambda asked: error(401, f"Incorrect API key provided: {key}")
    server = project.serve(env={"SPANJUDGE_TOKEN": TOKENS["admin"], "JUDGE_KEY": key, "OPENAI_LOG": "debug"})
    admin, as_json = bearer("admin"), {"Content-Type": "application/json"}

    ask(server, "POST", "/v1/traces", PROTOBUF | admin, data=request(answer(1, prompt), span(trace_id=0, input=prompt)))
    ask(server, "POST", "/v1/traces", as_json | admin, data=json.dumps({"resourceSpans": prompt}))
    ask(server, "POST", "/v1/traces", PROTOBUF | {"Authorization": f"Bearer {guess}"})
    ask(server, "POST", "/login", data={"token": guess})
    ask(server, "GET", f"/v1/spans?where=input={prompt}", log_in(server, "admin"))
    call(server, prompt.encode(), admin["Authorization"])
    eventually(lambda: "m/e waits" in server.log)
    server.stop()

    assert prompt in judge.requests[0].prompt
    assert "A request was refused" in server.log
    assert "a wrong token came from 127.0.0.1" in server.log
    assert [secret for secret in (key, prompt, guess, TOKENS["admin"]) if secret in server.log] == []
