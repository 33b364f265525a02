import pytest

from samebits.analysis.world_size.cure import unwrapped


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("model = DDP(Net(8).to(device), device_ids=[rank])  # wrapped", "model = Net(8).to(device)"),
        ("    self.net = DDP(net)", "self.net = net"),
        ("model = DDP(model)", None),
        ("model = DDP(", None),
        ("return DDP(Net())", None),
    ],
)
def test_removing_the_wrapper_does_not_remove_the_model(line, kept):
    assert unwrapped(line) == kept
