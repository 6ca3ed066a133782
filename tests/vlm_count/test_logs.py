"""Each package logs to stderr by default, and an application can silence or redirect it."""

import importlib
import logging

import pytest

from vlm_count.logs import configure_package_logger


@pytest.mark.parametrize("package", ["eval", "dataset_builder", "space", "vlm_count"])
def test_notice_reaches_stderr_once(package, capsys, monkeypatch):
    importlib.import_module(package)
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()])
    logging.getLogger(f"{package}.module").info("100% done")
    assert capsys.readouterr() == ("", "100% done\n")


def test_preset_level_silences_notices(capsys):
    logger = logging.getLogger("silenced_package")
    logger.setLevel(logging.WARNING)
    configure_package_logger(logger.name)
    logger.info("status")
    logger.warning("problem")
    assert capsys.readouterr().err == "problem\n"


def test_preset_handler_redirects_notices(capsys, tmp_path):
    logger = logging.getLogger("redirected_package")
    logger.addHandler(handler := logging.FileHandler(tmp_path / "log"))
    configure_package_logger(logger.name)
    logger.info("status")
    handler.close()
    assert (capsys.readouterr().err, (tmp_path / "log").read_text()) == ("", "status\n")
