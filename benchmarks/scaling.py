"""Time dataset building, multi-process evaluation and the leaderboard."""

import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import typer

from benchmarks.timing import measure_command
from dataset_builder.configs import CONFIGS
from dataset_builder.defaults import MAIN
from dataset_builder.drawing import draw_image
from vlm_count.threads import count_usable_cores

app = typer.Typer(add_completion=False)


@app.command("build")
def time_build() -> None:
    """Time the dataset builder against PNG-encoding the same images on the same cores."""
    with tempfile.TemporaryDirectory() as directory:
        seconds, peak_megabytes = measure_command("-m", "dataset_builder", "--out", directory)
        stored_megabytes = sum(file.stat().st_size for file in Path(directory).rglob("*")) / 1e6
    grid = CONFIGS[MAIN]
    images = [draw_image(example.scene) for layout in grid.iter_layouts(0, 1) for example in grid.draw(layout)]
    start = time.perf_counter()
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        list(pool.map(lambda image: image.save(io.BytesIO(), "PNG"), images))
    encoding_seconds = time.perf_counter() - start
    print(
        f"{seconds:.1f} s, {seconds / encoding_seconds:.2f}× encoding ({encoding_seconds:.1f} s); "
        f"{peak_megabytes:.0f} MB; {stored_megabytes:.0f} MB stored"
    )


@app.command("processes")
def time_processes(model: str = "HuggingFaceTB/SmolVLM-256M-Instruct", images: int = 24) -> None:
    """Time two single-threaded processes against one, from the first checkpoint file until run.json is written."""
    seconds = {}
    for process_count in (1, 2):
        with tempfile.TemporaryDirectory() as directory:
            launch = [
                "-m",
                "torch.distributed.run",
                "--nproc-per-node",
                str(process_count),
                "--master-addr",
                "127.0.0.1",
            ]
            options = ["--model", model, "--limit", str(images), "--processor-arg", "do_image_splitting=false"]
            command = [sys.executable, *launch, "-m", "eval", *options, "--device", "cpu", "--output-dir", directory]
            redirects: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, **redirects) as process:
                while process.poll() is None and not any(Path(directory).rglob("journal*")):
                    time.sleep(0.2)
                start = time.time()
            seconds[process_count] = next(Path(directory).rglob("run.json")).stat().st_mtime - start
    print(f"one: {seconds[1]:.1f} s; two: {seconds[2]:.1f} s; {seconds[1] / seconds[2]:.2f}× as fast")


@app.command("leaderboard")
def time_leaderboard(run: Path, port: int = 7871) -> None:
    """Measure start-up, view latency, CPU time and memory, with 10 and 1,000 renamed copies of the full run RUN."""
    from playwright.sync_api import sync_playwright

    views = {
        "Where does it break?": "table.heat-map",
        "What did it say?": ".card",
        "Who counts best?": "#ranking tbody tr",
    }
    content = json.loads((run / "run.json").read_bytes())
    for copy_count in (10, 1000):
        with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
            for number in range(copy_count):
                (run_directory := Path(directory, f"copy-{number}", run.name)).mkdir(parents=True)
                (run_directory / "run.json").write_text(json.dumps(content | {"model": f"copy-{number}"}))
                (run_directory / "predictions.parquet").symlink_to((run / "predictions.parquet").resolve())
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            start = time.perf_counter()
            server = psutil.Popen(
                [sys.executable, "-m", "space", "--results", directory, "--port", str(port)], stdout=subprocess.DEVNULL
            )
            try:
                while server.poll() is None:
                    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}"):
                        break
                    time.sleep(0.1)
                page.goto(f"http://127.0.0.1:{port}")
                page.locator("#ranking tbody tr").first.wait_for()
                times = [f"first table after {time.perf_counter() - start:.1f} s"]
                for name, selector in views.items():
                    time.sleep(3)  # the time that a visitor spends on the previous view
                    start = time.perf_counter()
                    page.get_by_role("tab", name=name).click()
                    page.locator(f"{selector}:visible").first.wait_for()
                    times.append(f"{name} {time.perf_counter() - start:.2f} s")
                times.append(f"{sum(server.cpu_times()[:2]):.1f} s of the server's CPU")
                print(f"{copy_count} runs: {'; '.join(times)}; {server.memory_info().rss / 1e6:.0f} MB")
            finally:
                server.kill()


if __name__ == "__main__":
    app()
