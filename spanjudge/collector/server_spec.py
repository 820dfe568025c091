from pydantic import BaseModel


class ServerSpec(BaseModel):
    pass
