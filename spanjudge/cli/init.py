"""`init`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spanjudge.cli.options import DEFAULT_DATA, AsJson, ConfigFile, Data
from spanjudge.cli.serve import DEFAULT_HTTP
from spanjudge.text import plural

if TYPE_CHECKING:
    from spanjudge.analysis.init.survey import Findings

HOW_TO_CONNECT = f"""No spans are stored yet. To send some, run `spanjudge serve`, and start your application with:
  OTEL_EXPORTER_OTLP_ENDPOINT=http://{DEFAULT_HTTP}
  OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf
  OTEL_SERVICE_NAME=my-app
Then `spanjudge init --force` fits the config to them."""

commands = typer.Typer()


@commands.command()
def init(
    force: Annotated[bool, typer.Option("--force", help="Replace the config if there is one.")] = False,
    data: Data = DEFAULT_DATA,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Say what the stored spans hold, and write a config that fits them."""
    from spanjudge.analysis.init import first_config
    from spanjudge.analysis.init.survey import MAX_SPANS
    from spanjudge.cli.opening import open_to_read
    from spanjudge.cli.output import print_json, say, warn
    from spanjudge.config import DEFAULT_PATH

    store, path, tell = open_to_read(data), config or DEFAULT_PATH, warn if as_json else say
    findings = store.workspace.monitors.survey()
    if sum(found.spans for found in findings) >= MAX_SPANS:
        tell(f"In the newest {MAX_SPANS:,} spans:\n")
    tell("\n\n".join(map(_described, findings)) or HOW_TO_CONNECT)

    proposals, provider = first_config.propose(findings), first_config.provider_with_key()
    _write(path, first_config.config_text(proposals, provider), force=force)
    monitors = [proposal.name for proposal in proposals if provider or not proposal.is_judged]
    tell(f"\nWrote {path}, with the monitors {', '.join(monitors)}.")
    if len(findings) > first_config.MAX_PROJECTS:
        tell(f"They cover at most {first_config.MAX_PROJECTS} projects, the largest first.")
    tell(
        f"Once they run, judges see {first_config.JUDGED_SAMPLE:.0%} of traces, "
        f"for at most {first_config.USD_PER_DAY} USD a day."
        if provider
        else "No API key was found, so the LLM judges in it are commented out."
    )
    if provider and not store.url and store.folder.has_server():
        paid = ", ".join(proposal.name for proposal in proposals if proposal.is_judged)
        warn(
            f"\nA server is running. If it reads {path}, it starts the paid monitors {paid} within seconds, "
            "on new traces. To stop them, remove them from that file."
        )
    if store.url:
        tell(f"\nNext: {store.url} runs its own config, so copy {path} to that server's machine.")
    elif findings:
        options = _options(data, config)
        tell(f"\nNext:\n  score the stored spans:  spanjudge backfill {monitors[0]}{options}")
        tell(f"  score new ones:          spanjudge serve{options}")
    if as_json:
        print_json({"projects": findings, "config": str(path), "monitors": monitors, "provider": provider})


def _write(path: Path, text: str, *, force: bool) -> None:
    from spanjudge.errors import UsageError

    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise UsageError(f"{path} exists and was left as it is: add --force, or --config with a new name") from None


def _described(found: "Findings") -> str:
    has = found.shares
    shares = {"input": has.input, "output": has.output, "documents": has.documents, "session": has.session}
    shares |= {"tool calls": has.tool_calls}
    lines = [
        f"{found.project}: {plural(found.traces, 'trace')}, {plural(found.spans, 'span')}",
        f"conventions: {', '.join(found.conventions) or 'none that is known; an input mapping can read attributes'}",
        "traces with " + ", ".join(f"{name} {_percent(share)}" for name, share in shares.items()),
    ]
    lines += [
        f"content capture is off in this library: {off.library} ({plural(off.calls, 'call')} with no text)\n"
        f"    to turn it on, {off.fix}"
        for off in found.content_off
    ]
    return "\n  ".join(lines)


def _percent(share: float) -> str:
    """0% means none, and 100% means all."""
    return f"{min(max(share, 0.01), 0.99) if 0 < share < 1 else share:.0%}"


def _options(data: str, config: Path | None) -> str:
    from shlex import quote

    given = {"data": None if data == DEFAULT_DATA else data, "config": config}
    return "".join(f" --{name} {quote(str(path))}" for name, path in given.items() if path)
