import pytest

from cute_kernels.operators import tuning_file


@pytest.fixture(autouse=True)
def tuned(tmp_path, monkeypatch):
    """The tuning file, which no test shares with the user."""
    path = tmp_path / "data" / "tuning.json"
    monkeypatch.setenv(tuning_file.VARIABLE, str(path))
    return path
