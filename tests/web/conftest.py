import pytest

from tests.web.browser import chromium, watched_page
from tests.web.site import running_site


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    with running_site(tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.fixture(scope="module")
def browser():
    """For one module only: Playwright keeps an event loop running in this thread, which other tests would meet."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, site):
    with watched_page(browser, site.url) as page:
        yield page
