import pytest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def write(folder):
    """Writes texts by their paths, or empty files, in a scratch folder that is the current one."""

    def write_files(files, encoding="utf-8"):
        for name, text in files.items() if isinstance(files, dict) else dict.fromkeys(files, "").items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode(encoding))

    return write_files
