from fastapi import APIRouter

from spanjudge.web.services import Services


def metrics_routes(services: Services) -> APIRouter:
    return APIRouter()
