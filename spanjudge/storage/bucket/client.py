"""One prefix of a bucket, reached as the `AWS_*` variables say."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore import exceptions
from obstore.store import S3Store

from spanjudge.errors import Conflict, StorageUnavailable, UsageError
from spanjudge.storage.paths import bucket_url

RETRIES = 4
SMALL_BYTES = 1 << 20
SMALL_WITHIN_S, LARGE_WITHIN_S = 30, 900  # for one request

# The library takes the first of these that is set whole. With none, it would ask the address of EC2's metadata.
_CREDENTIALS = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ("AWS_METADATA_ENDPOINT",),
)
_NOWHERE = "file:///no-metadata-service"  # no HTTP client can send to it


class BucketError(StorageUnavailable):
    """The reader knows it by this name, since DuckDB keeps only an error's text."""


class MissingObject(BucketError):
    """The bucket answered, and has no such object."""


class Bucket:
    """Safe to share between threads. Each object is sent in one request, so none is ever left in parts."""

    def __init__(self, url: str) -> None:
        self.url = bucket_url(url) or url
        name, _, prefix = self.url.removeprefix("s3://").partition("/")
        config, options = _settings(self.url)
        with self._explained():
            self._small, self._large = (
                S3Store(
                    name,
                    prefix=prefix or None,
                    config=config,
                    client_options=options | {"timeout": timedelta(seconds=within_s)},
                    retry_config={"max_retries": RETRIES, "retry_timeout": timedelta(seconds=SMALL_WITHIN_S)},
                )
                for within_s in (SMALL_WITHIN_S, LARGE_WITHIN_S)
            )

    def get(self, key: str) -> bytes:
        with self._explained(key):
            return bytes(self._large.get(key).bytes())

    def get_range(self, key: str, start: int, length: int) -> bytes:
        with self._explained(key):
            return bytes(self._for(length).get_range(key, start=start, length=length))

    def get_tagged(self, key: str) -> tuple[bytes, str | None]:
        """A small object, and the tag by which `swap` knows that it has not changed."""
        with self._explained(key):
            found = self._small.get(key)
            tag = found.meta["e_tag"]
            return bytes(found.bytes()), tag

    def put(self, key: str, body: bytes) -> None:
        with self._explained():
            self._for(len(body)).put(key, body, use_multipart=False)

    def swap(self, key: str, body: bytes, tag: str | None) -> None:
        """Replace the object that has this tag or, with None, make a new one. Raises `Conflict` if it is otherwise."""
        with self._explained():
            self._for(len(body)).put(key, body, mode="create" if tag is None else {"e_tag": tag})

    def sizes(self, folder: str) -> dict[str, int]:
        with self._explained():
            return {each["path"]: each["size"] for batch in self._small.list(folder) for each in batch}

    def delete(self, keys: Sequence[str]) -> None:
        with self._explained():
            self._small.delete(list(keys))

    def _for(self, size: int) -> S3Store:
        return self._small if size <= SMALL_BYTES else self._large

    @contextmanager
    def _explained(self, key: str | None = None) -> Iterator[None]:
        try:
            yield
        except (exceptions.PreconditionError, exceptions.AlreadyExistsError):
            raise Conflict(f"another backup was written to {self.url} meanwhile, and stands") from None
        except (exceptions.BaseError, FileNotFoundError, ValueError) as error:
            text = " ".join(str(error).partition("\n\nDebug source")[0].split())
            if said := re.search(r"<Code>(\w+)</Code>\s*<Message>(.*?)</Message>", text):
                text = f"{said[2]} ({said[1]})"
            if key and isinstance(error, FileNotFoundError | exceptions.NotFoundError) and "NoSuchBucket" not in text:
                raise MissingObject(f"{self.url} has no object {key}") from None
            if "redirect" in text.lower():
                text += "; set AWS_REGION to the bucket's region"
            raise BucketError(f"{self.url} cannot be used: {text[:500]}") from None


def _unread_credentials() -> str | None:
    """Where AWS's own tools would find them."""
    with suppress(OSError, RuntimeError):  # a service's user may have no home
        if name := next(filter(os.environ.get, ("AWS_PROFILE", "AWS_SHARED_CREDENTIALS_FILE")), None):
            return name
        if (Path.home() / ".aws").exists():
            return "~/.aws"
    return None


def _settings(url: str) -> tuple[Any, Any]:
    """What the library does not read from the environment itself: the store's config, and the client's options."""
    get = os.environ.get
    is_public = get("AWS_SKIP_SIGNATURE", "").lower() in ("true", "1")
    if not is_public and not any(all(map(get, names)) for names in _CREDENTIALS):
        advice = "For an EC2 instance's role, set AWS_METADATA_ENDPOINT to the address of its metadata service"
        if unread := _unread_credentials():
            advice = f"{unread} is not read; `aws configure export-credentials --format env` prints its variables"
        raise UsageError(
            f"there are no credentials for {url}: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. {advice}"
        )
    options: dict[str, object] = {}
    for name in ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        if (endpoint := get(name)) is not None:
            if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", endpoint, re.ASCII):
                raise UsageError(f"{name} must be an address such as https://s3.example.com:9000, or be unset")
            options["allow_http"] = endpoint.startswith("http://")
    for name in ("AWS_REGION", "AWS_DEFAULT_REGION"):
        if not re.fullmatch(r"[\w-]+", get(name, "unset"), re.ASCII):
            raise UsageError(f"{name} must be a region such as eu-west-1, or be unset")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        if re.search(r"[^ -~]", get(name, "")):  # the library would panic as it makes a header of it
            raise UsageError(f"{name} holds a line break, or another character that cannot be sent")
    if bundle := get("AWS_CA_BUNDLE"):
        options["root_certificate"] = Path(bundle).read_bytes()
    return {} if get("AWS_METADATA_ENDPOINT") else {"metadata_endpoint": _NOWHERE}, options
