"""Drive a real JupyterLab, started by `faultbook lab`, in a real browser."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import psutil
from playwright.sync_api import expect, sync_playwright
from support import FAULTBOOK, unavailable
from watching import until

PATIENCE_MS = 120_000
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}


class Lab:
    def __init__(self, page, url, folder):
        self.page, self.url, self.folder = page, url, folder

    def open(self, name):
        self.page.goto(f"{self.url}/lab/tree/{name}?token=test&reset")
        self._turn_to(name)

    def follow_link_to(self, name):
        self.output(name).click()
        self._turn_to(name)

    def reload(self, name):
        self.page.reload()
        self._turn_to(name)

    def switch_to(self, name):
        self.page.get_by_role("tab", name=name).click()
        self._turn_to(name)

    def save(self, name, words):
        self.menu("File", "Save Notebook")
        until(lambda: self.page.wait_for_timeout(50) or words in (self.folder / name).read_text())

    def diagnose(self, path):
        self.notebook.get_by_placeholder("or name files").fill(str(path))
        self.press("Diagnose")

    def shown(self, text):
        return self.notebook.locator(".jp-OutputArea-output").get_by_text(text).filter(visible=True)

    def _turn_to(self, name):
        self.notebook = self.page.get_by_role("tabpanel", name=name)
        expect(self.page.locator("#jp-main-statusbar").get_by_text(name)).to_be_visible()
        self.wait_until_idle()

    def wait_until_idle(self):
        expect(self.page.locator("#jp-main-statusbar").get_by_text("| Idle")).to_be_visible()

    def menu(self, name, item):
        self.page.locator(".lm-MenuBar-itemLabel").get_by_text(name, exact=True).click()
        self.page.locator(".lm-Menu-itemLabel").get_by_text(item, exact=True).click()

    def run_all(self):
        self.menu("Run", "Run All Cells")
        error = self.notebook.locator('[data-mime-type="application/vnd.jupyter.stderr"]')
        last = self.notebook.locator(".jp-CodeCell .jp-InputPrompt").last.filter(has_text=re.compile(r"\d"))
        expect(last.or_(error).first).to_be_attached()
        assert not error.count(), error.first.text_content()

    def output(self, text):
        return self.notebook.locator(".jp-OutputArea-output").get_by_text(text).first

    def scroll_to(self, code):
        self.notebook.locator(".jp-CodeCell").filter(has_text=code).evaluate("cell => cell.scrollIntoView()")

    def press(self, label):
        self.notebook.get_by_role("button", name=label).filter(visible=True).first.click()


def _address(runtime, server):
    while server.poll() is None:
        for path in runtime.glob("jpserver-*.json"):
            with contextlib.suppress(ValueError):
                return json.loads(path.read_text())["url"].rstrip("/")
        time.sleep(0.1)
    raise RuntimeError("JupyterLab did not start")


@contextlib.contextmanager
def running_lab(home: Path, theme="JupyterLab Light", size=(1366, 900), env=None):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or unavailable("chromium is not installed")
    for name, values in {**SETTINGS, "apputils-extension/themes": {"theme": theme}}.items():
        path = home / f"config/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    folders = {"JUPYTER_CONFIG_DIR": "config", "JUPYTER_RUNTIME_DIR": "runtime", "JUPYTER_DATA_DIR": "data"}
    environment = os.environ | {name: str(home / folder) for name, folder in folders.items()} | (env or {})
    options = ["--no-browser", "--ip=127.0.0.1", "--port=0", "--IdentityProvider.token=test"]
    options += ["--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    expect.set_options(timeout=PATIENCE_MS)
    with open(home / "lab.log", "w") as log:
        server = subprocess.Popen([*FAULTBOOK, "lab", home / "workbook", *options], env=environment, stderr=log)
    try:
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
            page = browser.new_context(viewport={"width": size[0], "height": size[1]}).new_page()
            page.set_default_timeout(PATIENCE_MS)
            lab = Lab(page, _address(home / "runtime", server), home / "workbook")
            lab.server = psutil.Process(server.pid)
            yield lab
            browser.close()
    finally:
        server.terminate()
        server.wait(60)
