"""A small PyTorch model, as the files that `one-import-pytorch` takes."""

from pathlib import Path

from tests.support.tools import package

NET = """import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = torch.nn.Linear(4, 3)

    def forward(self, x):
        return self.dense(x).relu()
"""


def save_state_dict():
    """Writes net.py and net.pth, and returns the module."""
    torch, names = package("torch"), {"__name__": "__main__"}
    package("onnxscript")
    Path("net.py").write_text(NET)
    exec(NET, names)
    torch.manual_seed(0)
    module = names["Net"]()
    torch.save(module.state_dict(), "net.pth")
    return module
