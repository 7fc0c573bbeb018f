from lightning_lora.runtime.plugins import NumberedLogger


def test_the_progress_bar_gets_the_runs_number(tmp_path):
    (tmp_path / "lightning_logs/version_11").mkdir(parents=True)
    logger = NumberedLogger(tmp_path)
    assert (logger.version, logger.log_dir) == (12, str(tmp_path / "lightning_logs/version_12"))
