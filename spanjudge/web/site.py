from fastapi import FastAPI

from spanjudge.web.services import Services


def make_site(services: Services) -> FastAPI:
    return FastAPI(title="spanjudge", docs_url=None, redoc_url=None)
