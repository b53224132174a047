"""Makes the README's picture, docs/images/panel.png, from a real run in JupyterLab.

Run it with the development environment's Python. It needs Chromium on PATH.
"""

import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tests.browser.jupyter import Notebook, Server, chromium  # noqa: E402

PICTURE = ROOT / "docs" / "images" / "panel.png"
START = "%load_ext nbdist\n%dist_init -n 3"
CELL = """%%distributed --trace
mine = torch.tensor([1.0, 2.0], device=device) + 10 * rank
everyone = [torch.empty_like(mine) for _ in range(world_size)]
dist.all_gather(everyone, mine)
dist.all_reduce(mine)
torch.stack(everyone) * rank"""


def main() -> None:
    program = shutil.which("chromium") or sys.exit("There is no chromium on PATH.")
    window = {"viewport": {"width": 1060, "height": 1400}, "device_scale_factor": 1.5}
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder)) as server,
        chromium(program) as browser,
    ):
        server.write("demo.ipynb")
        with Notebook(browser, server, "demo.ipynb", **window) as notebook:
            first, last = notebook.run(START), notebook.run(CELL)
            last.locator(".nbd-now svg").wait_for()
            notebook.type("")  # Takes the cursor and the cell toolbar out of the picture.
            top, bottom = first.bounding_box(), last.bounding_box()
            height = bottom["y"] + bottom["height"] - top["y"]
            notebook.page.screenshot(path=PICTURE, clip=top | {"height": height})
    print(f"Wrote {PICTURE}")


if __name__ == "__main__":
    main()
