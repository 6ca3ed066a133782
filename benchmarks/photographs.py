"""Time whole commands on photographs: a first run, a rerun from the feature cache, and a server such as llama.cpp."""

import base64
import csv
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import openai
import typer

from benchmarks.timing import measure_command, time_call
from dataset_builder.questions import build_count_question
from eval import find_runs

SUBJECTS = ("apples", "distinct objects", "fruits", "red apples", "apples on the tree")
MAX_NEW_TOKENS = 32
Replies = dict[tuple[str, str], str]  # by file name and question


def main(
    directory: Annotated[Path, typer.Argument(help="A directory of JPEG files.")],
    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct",
    images: int = 8,
    prompts: Annotated[int, typer.Option(min=1, max=len(SUBJECTS), help="Questions for each image.")] = 1,
    tiled: bool = False,
    rerun: Annotated[list[str] | None, typer.Option(help="Options to add in a rerun; repeatable.")] = None,
    server: Annotated[str | None, typer.Option(help="A command that serves the same model on --port.")] = None,
    port: int = 8089,
    connections: Annotated[int, typer.Option(help="Images that the server gets at once.")] = 1,
) -> None:
    """Every time includes start-up. The first run has an empty cache, so it includes the self-check too."""
    paths = sorted(directory.glob("*.jpg"))[:images]
    questions = [build_count_question(subject) for subject in SUBJECTS[:prompts]]
    with tempfile.TemporaryDirectory() as temp_name:
        dataset, results = Path(temp_name, "dataset"), Path(temp_name, "results")
        os.environ["HF_ASSETS_CACHE"] = str(Path(temp_name, "assets"))
        _write_dataset(dataset, paths, questions)
        command = ["-m", "eval", "--model", model, "--dataset", dataset, "--output-dir", results, "--no-follow-up"]
        command += ["--max-new-tokens", MAX_NEW_TOKENS, "--processor-arg", f"do_image_splitting={tiled}".lower()]
        first_seconds, peak_megabytes = measure_command(*command)
        print(f"first run: {first_seconds:.1f} s, {peak_megabytes:.0f} MB", flush=True)
        [stored] = find_runs(results)
        for options in rerun or []:
            seconds, _ = measure_command(*command, *shlex.split(options))
            print(f"rerun with {options}: {seconds:.1f} s, {first_seconds / seconds:.2f} times as fast", flush=True)
        expected = stored.predictions.set_index(["file_name", "question"])["reply"]
    if server:
        seconds, replies = time_call(query_server, server, port, connections, paths, questions)
        print(f"server: {seconds:.1f} s, {seconds / first_seconds:.2f} times the first run", flush=True)
        match_count = sum(reply.strip() == expected[key].strip() for key, reply in replies.items())
        print(f"{match_count} of {len(replies)} replies agree")


def query_server(command: str, port: int, connections: int, paths: list[Path], questions: list[str]) -> Replies:
    """Start `command`, and return its replies on `port` to `questions` about each of `paths`.

    There are no start-up checks. Each of the `connections` asks an image's questions in turn, for the prefix cache.
    """
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

    def query_image(path: Path) -> Replies:
        url, replies = f"data:image/jpeg;base64,{base64.b64encode(path.read_bytes()).decode()}", {}
        for question in questions:
            image = {"type": "image_url", "image_url": {"url": url}}
            messages: Any = [{"role": "user", "content": [image, {"type": "text", "text": question}]}]
            completion = client.chat.completions.create(
                model="served", messages=messages, temperature=0, max_tokens=MAX_NEW_TOKENS
            )
            replies[path.name, question] = completion.choices[0].message.content or ""
        return replies

    with subprocess.Popen(shlex.split(command)) as process, ThreadPoolExecutor(connections) as pool:
        try:
            while process.poll() is None:
                with suppress(openai.APIError):
                    client.models.list()
                    break
                time.sleep(0.05)
            return {key: reply for replies in pool.map(query_image, paths) for key, reply in replies.items()}
        finally:
            process.kill()


def _write_dataset(directory: Path, paths: list[Path], questions: list[str]) -> None:
    directory.mkdir()
    with (directory / "metadata.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file_name", "question", "count"])
        for path in paths:
            shutil.copy(path, directory)
            # The true count is a placeholder, since only times and replies are compared.
            writer.writerows([path.name, text, 1] for text in questions)


if __name__ == "__main__":
    typer.run(main)
