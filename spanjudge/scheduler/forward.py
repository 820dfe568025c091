from pydantic import BaseModel


class ForwardSpec(BaseModel):
    endpoint: str
