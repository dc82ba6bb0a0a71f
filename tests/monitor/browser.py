"""Just enough of Chromium's DevTools protocol to open a page and question it."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import tempfile

from tests.monitor.doubles import eventually

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--no-first-run",
    "--remote-debugging-pipe",
    # These keep it off the network.
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def open_page(url):
    sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []  # As root it will not start with one.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [CHROMIUM, *FLAGS, *sandbox, f"--user-data-dir={profile}"]
        # Chromium reads commands from descriptor 3 and answers on 4.
        redirect = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([*redirect, *command], **pipes) as process:
            try:
                yield PageHandler(process, url)
            finally:
                process.terminate()


class PageHandler:
    def __init__(self, process, url):
        self._process, self._ids, self._session, self._events = process, itertools.count(), {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Log", "Network", "Runtime"):
            self.call(f"{domain}.enable")
        self.resize(1280)
        self.visit(url)

    def visit(self, url):
        self.call("Page.navigate", url=url)
        self._await_document(f"location.href == {json.dumps(url)}")

    def reload(self):
        self.evaluate("window.isOld = true")
        self.call("Page.reload")
        self._await_document("!window.isOld")

    def resize(self, width):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def hover(self, selector):
        """Moves the mouse to the middle of an element."""
        node = f"document.querySelector({json.dumps(selector)})"
        box = self.evaluate(f"{node}.scrollIntoView(), {node}.getBoundingClientRect().toJSON()")
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        self.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)

    def call(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != request["id"]:
            self._events.append(message)
        assert "error" not in message, message
        return message["result"]

    def evaluate(self, expression):
        answer = self.call(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        nodes = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{nodes}.map(node => node.textContent)")

    def take_events(self, method):
        """Returns the events of one kind that have come since the last call."""
        taken = [event["params"] for event in self._events if event["method"] == method]
        self._events = [event for event in self._events if event["method"] != method]
        return taken

    def _await_document(self, condition):
        def is_loaded():
            with contextlib.suppress(AssertionError):  # The old document has just been dropped.
                return self.evaluate(f"{condition} && document.readyState == 'complete'")

        eventually(is_loaded)

    def _receive(self):
        message = bytearray()
        while (byte := self._process.stdout.read(1)) != b"\0":
            assert byte, "Chromium has exited"
            message += byte
        return json.loads(message)
