"""The names that a format's record gives for other libraries, against those libraries."""

import numpy as np
import pytest
import safetensors

import emu
from emu.dtypes.formats import FORMATS


@pytest.mark.parametrize("form", [form for form in FORMATS.values() if form.safetensors and form.bits != 4], ids=str)
def test_safetensors_writes_that_name(form, tmp_path):
    emu.save_tensors(path := tmp_path / "x.safetensors", {"x": np.zeros(4, form.dtype)})
    [(_, entry)] = safetensors.deserialize(path.read_bytes())
    assert entry["dtype"] == form.safetensors


@pytest.mark.parametrize("form", [form for form in FORMATS.values() if form.triton], ids=str)
def test_tritons_type_of_that_name_has_the_formats_fields(form):
    language = pytest.importorskip("triton.language")
    theirs = language.dtype(form.triton)
    assert theirs.primitive_bitwidth == form.bits
    assert not form.is_float or (theirs.fp_mantissa_width, theirs.exponent_bias) == (form.fraction_bits, form.bias)
