import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """These steps are so small that a second thread only takes time from the other test workers."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
