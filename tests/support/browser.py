"""Running a script on a report, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

QUIET = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"


def run_in_page(report, script, widths):
    """What the script returns at each width of the window. It finds the report's document in `page`."""
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser and not os.environ.get("CI"):
        pytest.skip("there is no Chromium to open the report in")
    frames = "".join(f'<iframe src="{report.name}" width="{width}" height="800"></iframe>' for width in widths)
    measure = f"""<script>onload = () => document.body.textContent = JSON.stringify(
        [...document.querySelectorAll("iframe")].map(frame => frame.contentDocument).map(page => {{ {script} }})
    )</script>"""
    (outer := report.with_name("frames.html")).write_text(measure + frames)
    flags = [*QUIET.split(), "headless", "dump-dom", "allow-file-access-from-files", "hide-scrollbars"]
    flags += [
        f"user-data-dir={report.with_name('profile')}",
        *["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]
    command = [browser, *(f"--{flag}" for flag in flags), outer.resolve().as_uri()]
    seen = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", seen, re.DOTALL)[1]))
