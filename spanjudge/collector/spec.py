"""The `attributes` and `prices` sections of the config, and how they become part of the data folder's policy."""

import logging
from typing import Annotated, Literal

import msgspec
from pydantic import BeforeValidator, Field

from spanjudge.errors import UsageError
from spanjudge.prices import OwnPrice
from spanjudge.privacy.policy import Policy, read_policy, write_policy
from spanjudge.storage.folder import Folder
from spanjudge.yaml_files import Section

log = logging.getLogger(__name__)

Column = Literal[
    "kind",
    "model",
    "provider",
    "input",
    "output",
    "input_messages",
    "output_messages",
    "tool_calls",
    "tool_name",
    "available_tools",
    "documents",
    "prompt_tokens",
    "completion_tokens",
    "cost_usd",
    "session_id",
    "user_id",
]
Name = Annotated[str, Field(min_length=1)]
Keys = Annotated[list[Name], BeforeValidator(lambda keys: [keys] if isinstance(keys, str) else keys)]
Rate = Annotated[float, Field(ge=0, le=1e9, allow_inf_nan=False)]


class PriceSpec(Section):
    """USD per million tokens. Those that are read from a cache or written to it cost as `input` unless given."""

    input: Rate
    output: Rate = 0
    cache_read: Rate | None = None
    cache_write: Rate | None = None

    def of(self, model: str) -> OwnPrice:
        read, write = (self.input if rate is None else rate for rate in (self.cache_read, self.cache_write))
        return OwnPrice(model, self.input, self.output, read, write)


AttributesSpec = dict[Column, Keys] | None  # None where the config is silent
PricesSpec = dict[Name, PriceSpec] | None


def keep_reading(folder: Folder, attributes: AttributesSpec, prices: PricesSpec) -> None:
    """Have every writer of the folder read spans so. Where the config is silent, what was stored goes on."""
    stored = read_policy(folder)
    for section, given, kept in (("attributes", attributes, stored.attributes), ("prices", prices, stored.prices)):
        if kept and given is None:
            log.warning("the data folder's %s still apply; to end that, configure `%s: {}`", section, section)
    if (policy := _with(stored, attributes, prices)) != stored:
        write_policy(folder, policy)


def offer_reading(folder: Folder, attributes: AttributesSpec, prices: PricesSpec) -> None:
    """`keep_reading` for a command, which must not change the rules under a running server."""
    if not folder.has_server():
        keep_reading(folder, attributes, prices)
    elif _with(stored := read_policy(folder), attributes, prices) != stored:
        raise UsageError(f"the server on {folder.path} runs with other attributes or prices than this config has")


def _with(policy: Policy, attributes: AttributesSpec, prices: PricesSpec) -> Policy:
    if attributes is not None:
        own_keys = tuple((column, tuple(keys)) for column, keys in sorted(attributes.items()))
        policy = msgspec.structs.replace(policy, attributes=own_keys)
    if prices is not None:
        policy = msgspec.structs.replace(policy, prices=tuple(price.of(model) for model, price in prices.items()))
    return policy
