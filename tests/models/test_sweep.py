"""Every image-text processor in transformers gives its own output and its model's positions, or is refused."""

import pytest
import transformers

from support import any_processor, families, sweep

MUST_BE_FAST = {"llava", "llava_onevision", "gemma3", "gemma4", "internvl", "mistral3", "glm4v", "llama4"}
THREE_AXES = {"glm4v", "qwen2_5_omni", "qwen3_omni_moe", "qwen2_5_vl", "qwen3_5"}
pytestmark = pytest.mark.filterwarnings("ignore")


def case(model_type):
    return pytest.param(model_type, marks=() if model_type in MUST_BE_FAST | THREE_AXES else pytest.mark.slow)


@pytest.mark.parametrize("model_type", [case(name) for name in any_processor.model_types()])
def test_a_processor_is_equal_or_refused(model_type):
    outcome, detail = sweep.judge(model_type)
    if model_type in MUST_BE_FAST:
        in_floats = model_type == "mistral3" and families.pixtral_always_pads()
        assert outcome == ("general, in floats" if in_floats else "general"), detail
    if model_type in THREE_AXES:
        assert detail == "three axes"
    if model_type == "t5gemma2":
        assert "encoder-decoder" in detail


@pytest.mark.slow
def test_the_page_has_the_sweeps_tables():
    if f"transformers {transformers.__version__}," not in sweep.PAGE.read_text():
        pytest.skip("the page is for another version of transformers")
    assert sweep.PAGE.read_text() == sweep.page_with(sweep.tables()), "run `make docs`"
