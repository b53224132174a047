import pytest

from tests import lab
from tests.browser.jupyter import Server, chromium


# Playwright runs an event loop on this thread, which nbclient cannot share: so not per session.
@pytest.fixture(scope="module")
def browser():
    lab.need("browser")
    with chromium(lab.program("chromium")) as browser:
        yield browser


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("jupyter")) as server:
        yield server
