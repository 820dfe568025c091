"""An alert's message as each service takes it. In every one, a value from a span stays plain text."""

import hashlib
import html
from typing import Literal
from urllib.parse import urlsplit

import msgspec

from spanjudge.alerts.messages import AlertMessage, described, headline

Format = Literal["json", "slack", "discord", "teams", "pagerduty"]

PAGERDUTY_URL = "https://events.pagerduty.com/v2/enqueue"
_BY_DOMAIN: dict[str, Format] = {
    "hooks.slack.com": "slack",
    "discord.com": "discord",
    "discordapp.com": "discord",
    "webhook.office.com": "teams",
    "api.powerplatform.com": "teams",
}


def format_for(url: str) -> Format:
    host = f".{urlsplit(url).hostname}"
    return next((form for domain, form in _BY_DOMAIN.items() if host.endswith(f".{domain}")), "json")


def body(message: AlertMessage, form: Format, routing_key: str | None = None) -> bytes:
    if form == "pagerduty":
        return msgspec.json.encode(_pagerduty(message, routing_key))
    chat = {"slack": _slack, "discord": _discord, "teams": _teams}.get(form)
    return msgspec.json.encode(chat(described(message)) if chat else message)


def _slack(text: str) -> object:
    # Slack reads markup in neither of these, and mentions and links only between angle brackets.
    text = html.escape(text, quote=False)
    block = {"type": "section", "text": {"type": "plain_text", "text": text[:3_000], "emoji": False}}
    return {"text": text, "mrkdwn": False, "blocks": [block]}


def _discord(text: str) -> object:
    """Discord reads no markup in a code block, and takes 2,000 characters."""
    fenced = text.replace("`", "'")[:1_900]
    return {"content": f"```\n{fenced}\n```", "allowed_mentions": {"parse": []}}


def _teams(text: str) -> object:
    """An Adaptive Card. Unlike a TextBlock, a TextRun is not read as Markdown."""
    lines = [{"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": line}]} for line in text.splitlines()]
    card = {"type": "AdaptiveCard", "version": "1.2", "body": lines}
    return {
        "type": "message",
        "attachments": [{"contentType": "application/vnd.microsoft.card.adaptive", "content": card}],
    }


def _pagerduty(message: AlertMessage, routing_key: str | None) -> object:
    """An event of the Events API v2. The clearing resolves the incident that the firing opened."""
    about = repr((message.alert, message.monitor, message.evaluator))
    return {
        "routing_key": routing_key,
        "event_action": "trigger" if message.state == "firing" else "resolve",
        "dedup_key": f"spanjudge-{hashlib.sha256(about.encode()).hexdigest()[:32]}",
        "payload": {
            "summary": headline(message)[:1_024],
            "source": "spanjudge",
            "severity": "error",
            "timestamp": message.time,
            "custom_details": message,
        },
    }
