"""The pytest hooks of this suite."""

from hypothesis import settings

from tests.helpers.tuning import freeze_imports, tune_process

# A test takes its settings from the profile when it is defined, so this comes before any test file is imported.
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_configure():
    tune_process()


def pytest_collection_finish():
    freeze_imports()
