"""Whether a pydantic-ai agent gets the same results from a server's monitor and from an experiment stored there.

It needs `pydantic-ai-slim[openai]`. The agent's model and the judge are loopback servers.

    python -m benchmarks.live_and_offline
"""

import json
import os
import zlib
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import spanjudge
from benchmarks.harness import scratch
from spanjudge.config import load_config
from spanjudge.evaluators.runner import run_sync
from tests.judge_server import JudgeServer, Reply, Request, verdict
from tests.server import eventually

# The orders that the model looks up for each question, one after another.
PLANS = {"Hello": [], "Where is A?": ["A"], "And A and B?": ["A", "B"], "Is B late?": ["B"] * 3, "Find X": ["X", "A"]}
EVALUATORS: dict[str, dict[str, Any]] = {
    **{name: {"use": name} for name in ("no_loops", "no_tool_errors", "tool_arguments", "word_overlap")},
    **{name: {"use": name} for name in ("goal_reached", "instructions_followed", "user_frustration")},
    "max_steps": {"use": "max_steps", "limit": 2},
    "max_cost": {"use": "max_cost", "limit_usd": 0.00006},
}


def model(request: Request) -> Reply:
    messages = request.body["messages"]
    plan = PLANS[next(each["content"] for each in messages if each["role"] == "user")]
    message: dict[str, Any] = {"role": "assistant", "content": "The order has shipped."}
    if left := plan[sum(each["role"] == "tool" for each in messages) :]:
        function = {"name": "track", "arguments": json.dumps({"order": left[0]})}
        message = {"role": "assistant", "tool_calls": [{"id": "call", "type": "function", "function": function}]}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if left else "stop"}
    usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
    reply = {"id": "1", "object": "chat.completion", "created": 1, "model": "gpt-4o-mini", "usage": usage}
    return Reply(reply | {"choices": [choice]})


def judge(request: Request) -> Reply:
    """Its explanation is a checksum, so two results are equal only if their prompts were."""
    label = request.body["response_format"]["json_schema"]["schema"]["properties"]["label"]["enum"][0]
    return verdict(label, str(zlib.crc32(request.prompt.encode())))


def make_task(url: str, provider: TracerProvider) -> Any:
    from pydantic_ai import Agent, InstrumentationSettings, ModelRetry

    os.environ |= {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "unused"}
    Agent.instrument_all(InstrumentationSettings(tracer_provider=provider))
    agent = Agent("openai-chat:gpt-4o-mini", name="desk", instructions="Track orders. Be brief.")

    @agent.tool_plain
    def track(order: str) -> str:
        if order == "X":
            raise ModelRetry("there is no such order")
        return f"Order {order} has shipped."

    async def task(question: str) -> str:
        return str((await agent.run(question)).output)

    return task


def main() -> None:
    with scratch() as project, JudgeServer(model) as models, JudgeServer(judge) as judges:
        monitors = {"m": {"scope": "trace", "quiet": "1s", "evaluators": list(EVALUATORS)}}
        config = {"judges": {"default": {"model": "gpt-4o-mini", "base_url": judges.url}}}
        project.configure(json.dumps(config | {"evaluators": EVALUATORS, "monitors": monitors}))
        server, provider = project.serve(), TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{server.url}/v1/traces")))
        task = make_task(models.url, provider)
        loaded = load_config(project.path / "spanjudge.yaml")
        evaluators = [loaded.definition(name).build() for name in EVALUATORS]
        store = spanjudge.Store(server.url)

        async def run() -> spanjudge.Experiment:
            for question in PLANS:
                await task(question)
            return await spanjudge.async_run_experiment(
                list(PLANS), task, evaluators, tracer_provider=provider, store=store
            )

        experiment = run_sync(run())
        provider.shutdown()
        renamed = {f"{each.name}_later": each for each in evaluators}
        experiment = spanjudge.evaluate_experiment(experiment.id, renamed, store=store, print_summary=False)
        query = "SELECT input, r.name, r.status, score, label, explanation FROM results r JOIN traces USING (trace_id)"
        eventually(lambda: len(project.sql(query)) == len(PLANS) * len(EVALUATORS))
        live = {row[:2]: row[2:] for row in project.sql(query)}
    for title, suffix in (("as it ran", ""), ("evaluated later", "_later")):
        results = ((run, name, run.results[name + suffix]) for run in experiment.runs.values() for name in EVALUATORS)
        offline = {(run.example.input, name): (r.status, r.score, r.label, r.explanation) for run, name, r in results}
        different = {key: (live[key], offline[key]) for key in live if live[key] != offline[key]}
        print(f"{title}: {len(live) - len(different)} of {len(live)} results equal the monitor's")
        assert not different, different


if __name__ == "__main__":
    main()
