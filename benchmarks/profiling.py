"""What a profile of 200,000 instructions and each of its views cost, and how large they are.

    python -m benchmarks.profiling

Times are CPU seconds, from shapes alone. With Chromium on PATH, it also opens the page.
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import kernellang as kl
from benchmarks.cpu_time import timed
from benchmarks.overhead import KERNELS

INSTRUCTIONS = 200_000
FLAGS = [
    *("--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-component-update"),
    *("--disable-quic", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
]


def script_seconds(page):
    """From the start of loading until the timeline is drawn, by the page's own clock: wall time."""
    page.write_text(page.read_text("utf-8") + "<script>document.body.textContent = performance.now()</script>", "utf-8")
    command = [shutil.which("chromium"), *FLAGS, f"--user-data-dir={page.parent / 'browser'}", "--dump-dom"]
    output = subprocess.run([*command, page.as_uri()], capture_output=True, text=True, check=True).stdout
    return float(output.rpartition("<body>")[2].partition("<")[0]) / 1e3


if __name__ == "__main__":
    for name, call in KERNELS.items():
        with tempfile.TemporaryDirectory() as folder:
            compiled, tracing = timed(kl.compile, *call(INSTRUCTIONS), target="trn3")
            profile, timing = timed(kl.profile, compiled)
            _, table = timed(str, profile)
            print(f"{name}: tracing {tracing:.1f} s, timing {timing:.1f} s, detail and table {table:.1f} s")
            print(f"  together {tracing + timing + table:.1f} s: {(timing + table) / tracing + 1:.1f} times the trace")
            for suffix in (".json", ".pftrace", ".html"):
                _, seconds = timed(profile.save, path := Path(folder, f"profile{suffix}"))
                print(f"  {suffix}: {seconds:.1f} s, {path.stat().st_size / 1e6:.2f} MB")
            if shutil.which("chromium"):
                print(f"  the page is drawn after {script_seconds(path):.1f} s of wall time")
        kl.clear_cache()
