import pytest
from checkpoint_files import TOYS
from mock_hub import MockHub


@pytest.fixture
def hub(tmp_path):
    names = ["config.json", "tokenizer.json", "model.safetensors"]
    mock = MockHub({name: (TOYS / "tiny-llama" / name).read_bytes() for name in names})
    mock.variables = {"HF_ENDPOINT": mock.url, "HF_HOME": str(tmp_path)}
    mock.cache = tmp_path / "hub" / "models--owner--model"
    yield mock
    mock.close()
