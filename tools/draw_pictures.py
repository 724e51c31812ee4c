"""Draw docs/images/ by doing the manual's walk-through in a real JupyterLab. It needs tests/ on PYTHONPATH."""

import shutil
import tempfile
from pathlib import Path

import faultbook
from jupyter_lab import running_lab

ROOT = Path(__file__).resolve().parent.parent
IMAGES = ROOT / "docs/images"


def walk_through(home: Path) -> None:
    with running_lab(home, size=(1280, 860)) as lab:
        lab.open("00_triage.ipynb")
        shutil.copy(ROOT / "data/logs/deepspeed_sigbus.log", lab.folder / "train.log")
        lab.run_all()
        lab.diagnose("train.log")
        lab.output("Read train.log").wait_for()
        lab.page.wait_for_timeout(2000)
        lab.notebook.screenshot(path=IMAGES / "triage.png")
        lab.follow_link_to("01_shared_memory.ipynb")
        lab.run_all()
        lab.scroll_to("book.summary()")
        lab.follow_link_to("09_postmortem.ipynb")
        lab.run_all()
        lab.notebook.get_by_placeholder("Your notes").fill("The job's template lacked --shm-size. We lost an hour.")
        lab.press("Export")
        lab.output("Wrote ").wait_for()
        lab.page.set_viewport_size({"width": 1040, "height": 720})
        lab.page.goto((lab.folder / "postmortem.html").as_uri())
        lab.page.screenshot(path=IMAGES / "postmortem.png")


if __name__ == "__main__":
    faultbook.probe("shm", ranks=4).figures()[0].savefig(IMAGES / "shm.png")
    faultbook.jobs(ROOT / "data/jobs/constructed").figures()[0].savefig(IMAGES / "hosts.png")
    with tempfile.TemporaryDirectory() as scratch:
        walk_through(Path(scratch))
