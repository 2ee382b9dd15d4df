import dataclasses
import json

import pytest

import dicomprep as dp
from dicomprep.recipe import presets


def test_defaults_and_spellings():
    recipe = dp.Recipe()
    assert recipe == dp.Recipe(size=224, fit="pad", dtype="uint8", window="auto", decode="exact")
    assert recipe == dp.Recipe(size=(224, 224), fit=" PAD") == dp.Recipe(size="224x224")
    assert dp.Recipe(size="512x256").shape == (512, 256)
    assert dp.Recipe(window="-600,1500").window == (-600, 1500)
    assert dp.Recipe(window="Soft tissue").window == "soft-tissue"
    assert repr(dp.Recipe(trim=True)) == "Recipe(size=224, fit='pad', dtype='uint8', window='auto', trim=True)"
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.size = 5


def test_presets_load_and_survive_json():
    assert set(presets()) == {"chest-xray", "ct-hu", "ct-brain", "mr", "mammography", "mammography-fast", "pet-suv"}
    for name in presets():
        recipe = dp.Recipe.load(name)
        assert dp.Recipe(**json.loads(json.dumps(recipe.to_dict()))) == recipe
    assert dp.Recipe.load("mammography").shape == (2048, 1024)


def test_a_new_window_brings_the_settings_that_it_needs():
    assert dp.Recipe().replace(window="hu").dtype == "uint16"
    assert dp.Recipe.load("mr").replace(window="auto").scope == "frame"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"windw": "auto"}, "'windw'. Did you mean 'window'"),
        ({"fit": "strech"}, "'strech'. Did you mean 'stretch'"),
        ({"window": "lugn"}, "'lugn'. Did you mean 'lung'"),
        ({"dtype": "float32"}, "'float32'"),
        ({"window": (40, 0)}, "positive width"),
        ({"window": (float("nan"), 1)}, "nan"),
        ({"window": "hu", "dtype": "uint8"}, "needs dtype 'uint16'"),
        ({"scope": "series"}, "needs window 'minmax' or 'percentile'"),
        ({"percentiles": (99, 1)}, "rising"),
        ({"voi": "window:0"}, "'window:0'"),
        *(({"size": size}, "size must be") for size in (0, -1, 2.5, True, (1, 2, 3), "big", 10**6)),
    ],
)
def test_a_mistake_names_itself(settings, message):
    with pytest.raises(dp.DicomprepError, match=message):
        dp.Recipe(**settings)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_as_people_save_it(tmp_path, encoding, newline):
    text = '# Größe\n\n Size = [64, 32]\nvoi = "name:Schädel"\n'.replace("\n", newline)
    (tmp_path / "r.toml").write_bytes(text.encode(encoding))
    assert dp.Recipe.load(tmp_path / "r.toml") == dp.Recipe(size=(64, 32), voi="name:schädel")


@pytest.mark.parametrize(("text", "message"), [("fit = pad", "line 1"), ("sise = 3", "'size'"), ("", "no setting")])
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(dp.DicomprepError, match=f"r.toml.*{message}"):
        dp.Recipe.load(tmp_path / "r.toml")


def test_an_unknown_preset_names_the_nearest():
    with pytest.raises(dp.DicomprepError, match="Did you mean 'chest-xray'"):
        dp.Recipe.load("chest_xray")
