"""The hint for llama.cpp's names, and the warning about four bits on a small model."""

import warnings

import pytest
import tiny
import transformers
from gguf_files import small_model, write_gguf

from ipex_lowbit import AccuracyWarning, AutoModelForCausalLM, FallbackWarning, LowBitConfig, optimize_model
from ipex_lowbit.quantize import small_models


@pytest.mark.parametrize(
    ("name", "weights", "cache"),
    [
        ("q4_0", "sym_int4", "sym_int4"),
        ("Q4_1", "asym_int4", "sym_int4"),
        ("Q4_K_M", "rot4", "sym_int4"),
        ("UD-Q4_K_XL", "rot4", "sym_int4"),
        ("iq4_xs", "rot4", "sym_int4"),
        ("IQ4_NL", "iq4_nl", "sym_int4"),
        ("q5_k_s", "asym_int5", "sym_int8"),
        ("Q6_K", "q6_k", "sym_int8"),
        ("q8_0", "sym_int8", "sym_int8"),
        ("q3_k_l", "rot3", "sym_int4"),
        ("IQ2_XXS", "q2_k", "sym_int4"),
        ("f16", "fp16", "fp16"),
        ("F32", "fp16", "fp32"),
    ],
)
def test_llama_cpps_names_get_a_hint(name, weights, cache):
    for option, nearest in (("low_bit", weights), ("kv_cache", cache)):
        with pytest.raises(ValueError, match=f"llama.cpp's name; our nearest format is '{nearest}'"):
            LowBitConfig(**{option: name})


def test_a_typing_error_keeps_its_own_hint():
    with pytest.raises(ValueError, match="did you mean 'sym_int8'"):
        LowBitConfig("symint8")


@pytest.fixture
def accuracy_warnings(monkeypatch):
    """Returns the warnings that a call gives, in a process that has given none and counts toy models as small."""
    monkeypatch.setattr(small_models, "_is_silent", False)
    monkeypatch.setattr(small_models, "_SMALL", range(10**6))

    def of(function, *args, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", AccuracyWarning)
            function(*args, **options)
        return [str(each.message) for each in caught if each.category is AccuracyWarning]

    return of


@pytest.mark.parametrize("way", ["in place", "while loading", "by transformers", "from a float GGUF file"])
def test_plain_four_bits_warn_once(way, accuracy_warnings, llama_folder, tmp_path):
    convert = {
        "in place": lambda: optimize_model(tiny.build("llama"), "nf4"),
        "while loading": lambda: AutoModelForCausalLM.from_pretrained(llama_folder, load_in_low_bit="nf4"),
        "by transformers": lambda: transformers.AutoModelForCausalLM.from_pretrained(
            llama_folder, quantization_config=LowBitConfig("nf4")
        ),
        "from a float GGUF file": lambda: AutoModelForCausalLM.from_gguf(
            write_gguf(tmp_path, small_model()), load_in_low_bit="nf4"
        ),
    }[way]
    (message,) = accuracy_warnings(convert)
    assert message.startswith("nf4 costs") and "rot4" in message and "sym_int8" in message
    assert not accuracy_warnings(convert) and not issubclass(AccuracyWarning, FallbackWarning)


def test_other_loads_neither_warn_nor_use_the_warning_up(accuracy_warnings, llama_folder, tmp_path):
    load = AutoModelForCausalLM.from_pretrained
    with small_models.no_accuracy_warning():
        load(llama_folder, load_in_4bit=True).save_low_bit(tmp_path)
    assert not accuracy_warnings(load, tmp_path, load_in_4bit=True)
    assert not accuracy_warnings(load, llama_folder, load_in_low_bit="sym_int5")
    assert not accuracy_warnings(load, llama_folder, load_in_low_bit="rot4", calibration=[tiny.text()])
    assert accuracy_warnings(load, llama_folder, load_in_4bit=True)


def test_the_size_decides(monkeypatch, recwarn):
    monkeypatch.setattr(small_models, "_is_silent", False)
    optimize_model(tiny.build("llama"))
    assert not recwarn
    optimize_model(tiny.build("llama-biased", vocab_size=80_000))
    assert "(12M parameters)" in str(recwarn.pop(AccuracyWarning).message)


def test_the_command_line_says_it_in_one_line(accuracy_warnings, run, llama_folder):
    lines = run("generate", llama_folder, "-p", "Hello", "--max-new-tokens", 1).err.splitlines()
    (line,) = (each for each in lines if "warning" in each.lower())
    assert line.startswith("ipex-lowbit: warning: sym_int4 costs") and line.endswith("at 8.")
