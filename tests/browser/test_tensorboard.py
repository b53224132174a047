"""The cells of docs/remote.md in JupyterLab: a worker's TensorBoard opens under its cell."""

import os
import re
import sysconfig
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.browser.jupyter import Notebook
from tests.fleet.machines import CODE, start_worker
from tests.fleet.waiting import TIMEOUT, eventually
from tests.lab import Network

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs/remote.md").read_text("utf-8")
START, TENSORBOARD, *_ = re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S)
TRAIN = """from torch.utils.tensorboard import SummaryWriter
from model import loss
with SummaryWriter("runs/on-the-pc") as writer:
    for step in range(1, 50): writer.add_scalar("loss", loss(step), step)
"""


@pytest.fixture(scope="module", autouse=True)
def pc():
    """Being autouse, it comes first, so Jupyter and the browser start on the laptop."""
    with Network() as network:
        laptop, pc = network.host("laptop"), network.host("pc")
        pc.refuse_inbound()
        pc.env["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        pc.env["TMPDIR"] = str(pc.home)  # where TensorBoard lists its running servers
        start_worker(pc, laptop)
        with laptop.entered():
            yield pc


def has_read_its_files():
    with closing(HTTPConnection("127.0.0.1", 6006, timeout=TIMEOUT)) as connection:
        connection.request("GET", "/data/plugin/scalars/scalars?run=on-the-pc&tag=loss")
        return b", 49, " in connection.getresponse().read()


def shows_the_run(cell):
    board = cell.frame_locator("iframe")
    eventually(has_read_its_files)  # which the page may have asked for too early
    board.locator(".reload-button").click()
    expect(board.get_by_text("on-the-pc").first).to_be_visible()
    expect(board.locator("scalar-card").first).to_contain_text("0.0204")  # 1 / 49


RECORD = """import asyncio, threading, tornado.web, tornado.websocket
cookies = {}
class Recorder(tornado.websocket.WebSocketHandler):
    def prepare(self):
        cookies[self.request.path] = self.request.headers.get("Cookie", "")
        if "Upgrade" not in self.request.headers:
            self.set_cookie("own", "kept")
            self.finish(cookies)
    def on_message(self, message): self.write_message(message.upper())
sockets = tornado.netutil.bind_sockets(7860, "127.0.0.1")
async def serve():
    tornado.httpserver.HTTPServer(tornado.web.Application([("/.*", Recorder)])).add_sockets(sockets)
    await asyncio.Event().wait()
threading.Thread(target=lambda: asyncio.run(serve()), daemon=True).start()
"""
CALL = """async () => {
    await fetch("/post", {method: "POST", body: new Uint8Array(1e6).fill(10)});
    const socket = new WebSocket("ws://127.0.0.1:7860/socket");
    socket.onopen = () => socket.send("hello");
    const answer = await new Promise(resolve => socket.onmessage = resolve);
    return [answer.data, await (await fetch("/last")).json()];
}"""


def keeps_the_login_from_a_workers_page(notebook):
    notebook.run(RECORD)
    notebook.run("%dist_forward 7860")
    jar = notebook.page.context.cookies()
    (login,) = (each["value"] for each in jar if each["name"].startswith("username-"))
    with notebook.page.expect_popup() as opened:
        notebook.page.get_by_role("link", name="http://127.0.0.1:7860/").click()
    with closing(opened.value) as page:
        page.wait_for_url("http://127.0.0.1:7860/")
        answer, cookies = page.evaluate(CALL)
    assert answer == "HELLO" and "_xsrf=" in cookies["/"]  # so the browser sends Jupyter's cookies
    assert all("own=kept" in cookies[path] for path in ("/post", "/socket", "/last"))
    assert not any(login in each for each in cookies.values())


def test_a_workers_tensorboard_opens_again_after_a_restart_and_gets_no_login(browser, server, pc):
    server.write("remote.ipynb")
    (server.folder / "model.py").write_text("def loss(step): return 1 / step")
    with Notebook(browser, server, "remote.ipynb") as notebook:
        start = notebook.run(START.replace("--workers 1", f"--workers 1 --code {CODE}"))
        expect(start).to_contain_text("Nothing listens on port 6006 of pc yet")
        notebook.run(TRAIN)
        shows_the_run(board := notebook.run(TENSORBOARD))
        expect(start.get_by_role("link", name="http://127.0.0.1:6006/")).to_have_attribute(
            "href", "http://127.0.0.1:6006/"
        )
        (listed,) = (pc.home / ".tensorboard-info").iterdir()
        entry = listed.read_bytes()

        notebook.restart_and_run_all()
        eventually(lambda: not listed.exists())  # it was asked to end, and has cleaned up
        listed.write_bytes(entry)  # as after a power cut
        expect(notebook.finished(board)).not_to_contain_text("Reusing")
        shows_the_run(board)
        keeps_the_login_from_a_workers_page(notebook)
    assert (pc.work / "runs").is_dir() and not (server.folder / "runs").exists()
