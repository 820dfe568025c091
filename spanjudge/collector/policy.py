from pydantic import BaseModel

from spanjudge.storage.folder import Folder


class RetentionSpec(BaseModel):
    pass


class RedactSpec(BaseModel):
    pass


def keep_policy(folder: Folder, retention: RetentionSpec, redact: RedactSpec) -> None:
    pass
