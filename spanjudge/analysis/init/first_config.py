"""A short, commented config that fits what a survey found. It is built as text, as half of it may be commented out."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from spanjudge.analysis.init.survey import Findings, Shares
from spanjudge.evaluators.judge.settings import PROVIDERS
from spanjudge.storage.filters import quoted

MAX_PROJECTS = 10
MOSTLY = 0.5  # of a project's traces
JUDGED_SAMPLE, USD_PER_DAY = 0.05, 1

_MODELS = {"openai": "gpt-4o-mini", "anthropic": "claude-haiku-4-5", "gemini": "gemini-2.5-flash"}

# Each evaluator's entry, and what it measures.
_KEYLESS = {
    "apologises": (
        "{use: contains_keyword, keyword: sorry, case_sensitive: false, direction: minimize}",
        "often a failure",
    ),
    "word_overlap": ("{use: word_overlap}", "the share of the answer's words that its sources hold"),
    "no_loops": ("{use: no_loops}", "whether the agent avoids repeating calls that get it nothing new"),
    "no_tool_errors": ("{use: no_tool_errors}", "whether every tool call worked"),
    "tool_arguments": ("{use: tool_arguments}", "whether each call fits its tool's schema"),
}
_JUDGED = {
    "relevance": ("{use: relevance}", "whether the answer addresses the question"),
    "hallucination": ("{use: hallucination}", "whether it claims what its sources do not support"),
    "document_relevance": ("{use: document_relevance}", "whether a retrieved document helps"),
    "tool_selection": ("{use: tool_selection}", "whether the right tool was chosen"),
    "goal_reached": ("{use: goal_reached}", "whether the agent's steps achieved what the user wanted"),
    "instructions_followed": ("{use: instructions_followed}", "whether it kept to its system prompt"),
    "user_frustration": ("{use: user_frustration}", "whether the user became frustrated with it"),
    "resolution": ("{use: resolution}", "whether the user got what they came for"),
}


@dataclass(frozen=True)
class Proposal:
    """One monitor. Its evaluators are either all keyless or all judged."""

    name: str
    scope: str
    where: str
    evaluators: list[str]

    @property
    def is_judged(self) -> bool:
        return self.evaluators[0] in _JUDGED


def provider_with_key() -> str | None:
    return next((name for name in _MODELS if os.environ.get(PROVIDERS[name].api_key_env, "").strip()), None)


def propose(findings: Sequence[Findings]) -> list[Proposal]:
    """Monitors for the largest projects that have something to evaluate, or else for any model calls to come."""
    useful = [each for each in findings if each.shares.model_calls or each.shares.output or each.shares.documents]
    proposals: list[Proposal] = []
    prefixes: set[str] = set()
    for number, found in enumerate(useful[:MAX_PROJECTS], 1):
        prefix = "_".join(re.findall(r"[a-z0-9]+", found.project.lower()))[:40] or "project"
        while prefix in prefixes:
            prefix += f"_{number}"
        prefixes.add(prefix)
        proposals += _for_project(f"{prefix}_" if len(useful) > 1 else "", _is_project(found.project), found.shares)
    return proposals or [
        Proposal("answers", "trace", "kind = 'LLM'", ["apologises"]),
        Proposal("judged_answers", "trace", "kind = 'LLM'", ["relevance"]),
    ]


def config_text(proposals: Sequence[Proposal], provider: str | None) -> str:
    """With no provider, all that would call a judge is commented out."""

    def judged(*lines: str) -> list[str]:
        return [line if provider else f"# {line}" for line in lines]

    used = {name for proposal in proposals for name in proposal.evaluators}

    def entries(evaluators: dict[str, tuple[str, str]]) -> list[str]:
        return [f"  {name}: {entry}  # {what}" for name, (entry, what) in evaluators.items() if name in used]

    lines = ["# Written by `spanjudge init`. Try a monitor on stored spans with `spanjudge preview MONITOR --run`."]
    if not provider:
        lines += [
            '# No API key was found. For LLM judges, set OPENAI_API_KEY and remove the "# " from the lines below.'
        ]
    judge = f"  default: {{provider: {provider or 'openai'}, model: {_MODELS[provider or 'openai']}}}"
    lines += ["", *judged("judges:", judge, f"budget: {{usd_per_day: {USD_PER_DAY}}}  # a hard cap on all judge calls")]
    lines += ["", "evaluators:", *entries(_KEYLESS), *judged(*entries(_JUDGED)), "", "monitors:"]
    for proposal in sorted(proposals, key=lambda proposal: proposal.is_judged):
        lines += judged(*_monitor(proposal)) if proposal.is_judged else _monitor(proposal)
    return "\n".join(lines) + "\n"


def _for_project(prefix: str, project: str, has: Shares) -> Iterator[Proposal]:
    sources = has.documents or has.tool_results
    calls = f"{project} AND kind = 'LLM' AND tool_calls IS NOT NULL"
    is_agent = has.tool_calls > 0
    # An agent's task can take many turns, and a turn that only asks a question back has not failed at it.
    task = "session" if has.session >= MOSTLY else "trace"
    of_tasks = {"goal_reached": is_agent, "instructions_followed": is_agent and has.system_prompt}
    of_sessions = {"user_frustration" if is_agent else "resolution": has.session}
    candidates: tuple[tuple[str, str, str, Mapping[str, float]], ...] = (
        ("agent_steps", "trace", project, {"no_loops": is_agent, "no_tool_errors": is_agent}),
        ("answers", "trace", project, {"apologises": not is_agent, "word_overlap": sources}),
        ("tool_calls", "span", calls, {"tool_arguments": has.calls_with_tools}),
        ("judged_answers", "trace", project, {"relevance": 1, "hallucination": sources}),
        ("judged_documents", "document", project, {"document_relevance": has.documents}),
        ("judged_tool_calls", "span", calls, {"tool_selection": has.calls_with_tools}),
        ("judged_tasks", task, project, of_tasks),
        ("judged_conversations", "session", project, of_sessions),
    )
    for name, scope, where, shares in candidates:
        if evaluators := [evaluator for evaluator, share in shares.items() if share]:
            yield Proposal(prefix + name, scope, where, evaluators)


def _monitor(proposal: Proposal) -> list[str]:
    return [
        f"  {proposal.name}:",
        f"    scope: {proposal.scope}",
        f"    where: {_yaml_text(proposal.where)}",
        *([f"    sample: {JUDGED_SAMPLE}", "    adaptive: true"] if proposal.is_judged else []),
        f"    evaluators: [{', '.join(proposal.evaluators)}]",
    ]


def _is_project(name: str) -> str:
    """SQL text cannot hold a NUL, so a pattern stands in for a name that has one."""
    if "\0" not in name:
        return f"project = {quoted(name)}"
    pattern = r"\x00".join(map(re.escape, name.split("\0")))
    return f"regexp_full_match(project, {quoted(pattern)})"


def _yaml_text(text: str) -> str:
    """A YAML string on one line. JSON's own escapes would split an emoji in two."""
    return "".join(
        each if each.isprintable() else f"\\U{ord(each):08x}" for each in json.dumps(text, ensure_ascii=False)
    )
