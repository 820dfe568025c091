from pydantic import BaseModel


class AlertSpec(BaseModel):
    monitor: str
    evaluator: str | None = None
