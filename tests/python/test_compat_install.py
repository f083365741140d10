"""`treadle.compat.install` and its launcher. They change a process, so each test starts its own."""

import pytest

from harness import manual_examples
from programs import python

PROGRAM = """
import importlib.metadata, importlib.util, multiprocessing, sys

import flash_attn.layers.rotary
import neighbour
from flash_attn import flash_attn_func
from flash_attn.bert_padding import pad_input
from flash_attn.flash_attn_interface import flash_attn_unpadded_func

def report():
    versions = [importlib.metadata.version(name) for name in ("flash_attn", "flash-attn")]
    print(flash_attn_func.__module__, flash_attn.__version__, *versions, flush=True)

if __name__ == "__main__":
    assert importlib.util.find_spec("flash_attn") and not importlib.util.find_spec("flash_attn.ops")
    assert flash_attn.layers.rotary is sys.modules["treadle.compat.flash_attn.layers.rotary"]
    assert "torch" not in sys.modules
    report()
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
    print(sys.argv[1:])
    sys.exit(7)
"""

TRANSFORMERS_PROGRAM = """
treadle.compat.install()
from transformers import AutoConfig, AutoModel
from transformers.utils import import_utils

import_utils.is_torch_cuda_available = lambda: True  # or it would not look for flash-attn
torch.set_grad_enabled(False)
torch.manual_seed(0)
sizes = dict(vocab_size=9, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
sizes |= dict(num_attention_heads=2, num_key_value_heads=1, sliding_window=3, initializer_range=0.2)
model = AutoModel.from_config(AutoConfig.for_model("mistral", **sizes), attn_implementation="eager")
ids, real = torch.randint(9, (2, 8)), torch.arange(8) >= torch.tensor([[3], [0]])
expected = model(ids, attention_mask=real).last_hidden_state[real]
assert import_utils.is_flash_attn_2_available()
model.half().config._attn_implementation = "flash_attention_2"  # the setter insists on a GPU
result = model(ids, attention_mask=real).last_hidden_state[real]
torch.testing.assert_close(result.float(), expected, rtol=0, atol=0.03)
"""


@pytest.mark.parametrize("as_module", [False, True], ids=["script", "module"])
def test_a_program_and_its_children_run_unedited(tmp_path, as_module):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "flash_attn.py").write_text("raise ImportError('the installed one')")
    program = ["-m", "program"] if as_module else [tmp_path / "program.py"]
    folder = tmp_path if as_module else None
    done = python("-m", "treadle.compat", *program, "--", "--help", folder=folder)
    report = "treadle.compat.flash_attn.flash_attn_interface 2.8.3 2.8.3 2.8.3"
    assert done.stdout.splitlines() == [report, report, "['--', '--help']"], done.stderr
    assert done.returncode == 7


def test_a_missing_script_is_named():
    done = python("-m", "treadle.compat", "missing.py")
    assert done.returncode == 2
    assert "there is no file missing.py" in done.stderr


def test_installing_after_another_flash_attn_is_refused(tmp_path):
    (tmp_path / "flash_attn.py").touch()
    done = python("-c", "import flash_attn, treadle.compat as c; c.install()", folder=tmp_path)
    assert "another flash_attn has been imported already" in done.stderr


def test_the_manuals_examples_run_and_transformers_uses_it_as_flash_attention_2():
    pytest.importorskip("transformers")
    examples = "".join(manual_examples("from-flash-attn.md"))
    done = python("-c", examples + TRANSFORMERS_PROGRAM)
    assert done.returncode == 0, done.stderr
