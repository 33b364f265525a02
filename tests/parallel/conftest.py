import pytest
import torch

from samebits.parallel import keys


@pytest.fixture(autouse=True)
def leave_the_process_as_it_was(monkeypatch):
    monkeypatch.setattr(keys, "have_been_keyed", False)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
