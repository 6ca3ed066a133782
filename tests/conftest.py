import gc
import os
from dataclasses import replace

import pytest
from filelock import FileLock
from hypothesis import settings

from dataset_builder.build import build_dataset
from dataset_builder.configs import CONFIGS
from eval import evaluate_model
from eval.analysis.tune import api, trainer
from eval.analysis.tune.side_effects import build_transfer_images
from eval.config import enable_huge_pages
from eval.engine.disk_cache import DiskCache
from eval.engine.stop_criteria import StopCriteria
from tests.helpers.fake_hub import FakeHub, build_environment
from tests.helpers.fake_server import serve_mock
from tests.helpers.tiny_models import save_checkpoint

os.environ["VLM_COUNT_CACHE_GB"] = "0"  # cached features or a remembered self-check would mask planted faults
enable_huge_pages()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """The imported libraries hold millions of permanent objects, which every full collection would scan."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    """Native libraries report their frozen objects as leaks at exit."""
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def temporary_assets_directory(tmp_path_factory):
    """Keep every cache out of the user's home directory, in subprocesses too."""
    directory = str(tmp_path_factory.mktemp("assets"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ASSETS_CACHE", directory)
        patch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", directory)
        yield


@pytest.fixture
def disk_cache(monkeypatch, tmp_path):
    """Enable an empty cache of features and self-checks."""
    monkeypatch.setenv("VLM_COUNT_CACHE_GB", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr("eval.engine.disk_cache.MIN_FREE_DISK_BYTES", 0)
    return DiskCache.from_environment()


@pytest.fixture(scope="session", autouse=True)
def short_readout_fits():
    """A test of the read-out's accuracy sets its own step count."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("eval.readout.fit.STEPS_PER_ROOT_IMAGE", 2)
        yield


def shrink_main(monkeypatch):
    monkeypatch.setitem(CONFIGS, "main", replace(CONFIGS["main"], layouts={3: 1, 12: 1}))


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """The default build, which all xdist workers share. Tests must not change it."""
    base_directory = tmp_path_factory.getbasetemp()
    shared_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
    directory = shared_directory / "shared-data" / "vlm-count"
    with FileLock(shared_directory / "dataset.lock"):
        if not directory.exists():
            build_dataset(directory)
    return directory


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Tests must not change it."""
    directory = tmp_path_factory.mktemp("models") / "tiny-qwen"
    save_checkpoint(directory)
    return directory


@pytest.fixture
def evaluate(dataset, checkpoint, tmp_path):
    def run(model=checkpoint, **options):
        defaults = {"dataset": str(dataset), "limit": 4, "max_new_tokens": 4, "output_dir": tmp_path / "results"}
        return evaluate_model(model, **defaults | options)

    return run


@pytest.fixture
def command(monkeypatch, capsys):
    """Run `python -m eval ...` in this process. Returns the exit code, stdout and stderr."""
    from eval.cli import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["eval", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        code = stop.value.code
        return (1, out, err + code) if isinstance(code, str) else (code or 0, out, err)

    return run


@pytest.fixture
def forced_count_reply(monkeypatch):
    """Random weights seldom give a count, so each reply is taken to begin with one."""
    finalize_output = StopCriteria.finalize_output

    def finalize_with_count(self, prepared, tokens):
        return finalize_output(self, prepared, [*self.tokenizer.encode("{12}"), self.tokenizer.eos_token_id])

    monkeypatch.setattr(StopCriteria, "finalize_output", finalize_with_count)


@pytest.fixture(scope="module")
def small_transfer_set():
    images = build_transfer_images()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "build_transfer_images", lambda _: [*images[:2], images[25], images[50], images[-1]])
        patch.setattr(trainer, "VALIDATION_INTERVAL", 2)
        yield


def use_hub(monkeypatch, url, directory):
    """Point every client in this process at a loopback Hub, logged in as ada."""
    import datasets
    import transformers.utils.hub
    from huggingface_hub import constants, hf_api

    home = directory / "hf"
    for name, value in build_environment(url, home).items():
        monkeypatch.setenv(name, value)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    patches = {
        constants: {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_DISABLE_XET": True}
        | {"HF_HUB_DISABLE_TELEMETRY": True}
        | {"HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN_PATH": str(home / "token")},
        hf_api.api: {"endpoint": url},
        transformers.utils.hub.hf_api(): {"endpoint": url},  # made once, and cached for later tests
        datasets.config: {"HF_ENDPOINT": url, "USE_PARQUET_EXPORT": False, "HF_UPDATE_DOWNLOAD_COUNTS": False}
        | {"HF_DATASETS_CACHE": home / "datasets"},
    }
    for owner, values in patches.items():
        for name, value in values.items():
            monkeypatch.setattr(owner, name, value)
    monkeypatch.setattr("vlm_count.hub.INITIAL_BACKOFF_SECONDS", 0.001)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with FakeHub() as server:
        use_hub(monkeypatch, server.url, tmp_path)
        yield server
        server.shutdown()


@pytest.fixture
def server():
    with serve_mock() as mock:
        yield mock


@pytest.fixture
def evaluate_served(server, dataset, tmp_path):
    """Evaluate the model behind `server`."""

    def run(**options):
        defaults = {"base_url": server.url, "dataset": dataset, "limit": 2, "output_dir": tmp_path}
        return evaluate_model("org/served", **defaults | options)[0]

    return run
