"""Customers who talk to the bot, whose spans go through the stock OpenTelemetry SDK and OTLP exporter."""

import random
import time

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Tracer

from spanjudge.demo import shop
from spanjudge.demo.bot import NEW_RELEASE, OLD_RELEASE, Conversation, Release

PROJECT = "support-bot"
HISTORY_DAYS, NEW_RELEASE_DAYS, HISTORY_CONVERSATIONS = 6, 2.5, 140
CUSTOMERS = 60
DAY_NS, MINUTE_NS = 86_400 * 10**9, 60 * 10**9


class Traffic:
    """Each `send_` method returns once the server has answered for its spans."""

    def __init__(self, grpc_address: str, token: str) -> None:
        headers = {"authorization": f"Bearer {token}"} if token else None
        direct = (("grpc.enable_http_proxy", 0),)
        exporter = OTLPSpanExporter(grpc_address, insecure=True, headers=headers, channel_options=direct)  # type: ignore[arg-type]
        self._batches = BatchSpanProcessor(exporter, max_queue_size=4_096)
        self._tracers = {release.version: self._tracer(release) for release in (OLD_RELEASE, NEW_RELEASE)}
        self._chance = random.Random(7)

    def send_history(self) -> None:
        """The last days, in which the new release took over from the old."""
        end_ns = time.time_ns() - 10 * MINUTE_NS
        for age_days in sorted(self._chance.uniform(0, HISTORY_DAYS) for _ in range(HISTORY_CONVERSATIONS))[::-1]:
            release = NEW_RELEASE if age_days < NEW_RELEASE_DAYS else OLD_RELEASE
            self._converse(release, end_ns - int(age_days * DAY_NS))
        self._batches.force_flush()

    def send_conversation(self) -> None:
        """One that has just ended."""
        self._converse(NEW_RELEASE, time.time_ns() - 2 * MINUTE_NS)
        self._batches.force_flush()

    def close(self) -> None:
        self._batches.shutdown()  # type: ignore[no-untyped-call]

    def _tracer(self, release: Release) -> Tracer:
        resource = Resource.create({"service.name": PROJECT, "service.version": release.version})
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(self._batches)
        return provider.get_tracer(__name__)

    def _converse(self, release: Release, start_ns: int) -> None:
        chance = self._chance
        conversation = Conversation(
            self._tracers[release.version], release, chance, f"customer-{chance.randrange(CUSTOMERS)}", start_ns
        )
        for article in chance.sample(shop.ARTICLES, chance.choice((1, 2, 2, 3))):
            about_order = chance.choice(shop.ORDER_QUESTIONS).format(f"A-{chance.randrange(10_000, 100_000)}")
            conversation.ask(about_order if chance.random() < 0.33 else chance.choice(article.questions))
            conversation.wait(15_000)
        if chance.random() < 0.9:
            conversation.ask(chance.choice(shop.COMPLAINTS if conversation.went_wrong else shop.THANKS))
