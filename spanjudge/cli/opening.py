"""Opens the data folder and the config for a command that stores spans or shows them to a judge."""

from pathlib import Path

from spanjudge.collector.privacy.policy import offer_policy
from spanjudge.config import Config, load_config
from spanjudge.store import Store


def open_with_policy(data: Path, config_path: Path | None) -> tuple[Store, Config]:
    """The config's redaction and retention hold from here on."""
    config, store = load_config(config_path, data), Store(data)
    offer_policy(store.folder, config.retention, config.redact)
    return store, config
