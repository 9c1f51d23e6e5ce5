"""
Layout of the HTML report in Chromium, measured by a script in a page that embeds it in iframes.
"""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from explained_programs import UNSAFE_NAME, build_unsafe_name_report, compile_layers

from xdsl_shard.report.drawing import escape_unprintable

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium")

MEASURE_SCRIPT = """
onload = () => document.querySelector("pre").textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page, contentWindow: view}) => ({
    overflow: page.documentElement.scrollWidth - view.innerWidth,
    resourceCount: page.querySelectorAll("img, script, link").length,
    text: page.body.innerText,
    background: view.getComputedStyle(page.documentElement).backgroundColor,
    textColor: view.getComputedStyle(page.querySelector("svg text")).fill,
    clipped: [...page.querySelectorAll("svg text")].filter(text => {
      const inner = text.getBoundingClientRect(), outer = text.ownerSVGElement.getBoundingClientRect();
      return !inner.width || inner.left < outer.left - 1 || inner.right > outer.right + 1;
    }).length,
  })));
"""


def measure_pages(pages, output_directory, is_dark):
    frames = "".join(
        f'<iframe width="{width}" srcdoc="{html.escape(page)}"></iframe>' for page, width in pages
    )
    wrapper_page = (
        f'<!DOCTYPE html><meta charset="utf-8">{frames}<pre></pre><script>{MEASURE_SCRIPT}</script>'
    )
    (path := output_directory / "frames.html").write_text(wrapper_page, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync dump-dom".split()  # noqa: SIM905
    flags += [
        f"user-data-dir={output_directory / 'profile'}",
        f"blink-settings=preferredColorScheme={int(not is_dark)}",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")
    command = [CHROMIUM, *(f"--{flag}" for flag in flags), path.as_uri()]
    dom = subprocess.run(
        command, capture_output=True, check=True, timeout=120, encoding="utf-8"
    ).stdout
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom, re.DOTALL)[1]))


def compute_brightness(color):
    return sum(map(int, re.findall(r"\d+", color)[:3])) / (3 * 255)


@pytest.mark.parametrize("is_dark", [False, True])
def test_page_has_contrast_and_no_overflow_at_each_width(tmp_path, is_dark):
    reports = [compile_layers(3, device_count=3).explain(), build_unsafe_name_report()]
    pages = [(report.to_html(), width) for report in reports for width in (1200, 360)]
    measurements = measure_pages(pages, tmp_path, is_dark)
    for page in measurements:
        assert page["overflow"] <= 0 and page["resourceCount"] == page["clipped"] == 0
        assert (compute_brightness(page["background"]) < 0.5) == is_dark
        assert (
            abs(compute_brightness(page["background"]) - compute_brightness(page["textColor"]))
            > 0.7
        )
    assert "layers.{0..2}.up" in measurements[0]["text"]
    assert escape_unprintable(UNSAFE_NAME) in measurements[-1]["text"]
