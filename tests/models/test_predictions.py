"""A classifier scores what it is for, and says what it left out."""

import csv
import hashlib
import io

import numpy as np
import pytest
import torch

import dicomprep as dp
from dicomprep.models import predictions
from tests.builders import cached, dicom
from tests.common import cli, write

RECIPE = dp.Recipe(4, window="full")
#: The grey of each file of one study, by its name, which begins with its modality.
GREYS = {"CR-AP": 10, "CR-PA": 20, "DX-PA": 60, "SEG-": 255, "US-": 200}


def image(grey, modality="CR", view=None):
    ids = {"PatientID": "7", "StudyInstanceUID": "1.1"}
    return dicom(
        np.full(np.shape(grey) + (4, 4), np.reshape(grey, (*np.shape(grey), 1, 1)), "u1"),
        Modality=modality,
        ViewPosition=view,
        **ids,
    )


def mean_grey():
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(1, 1, bias=False))
    torch.nn.init.constant_(model[2].weight, 255)
    return model


def classifier(recipe, **options):
    return dp.Classifier(mean_grey(), recipe, dp.BatchTransform(0, 1), ["grey"], "numbers", **options)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    for name, grey in GREYS.items():
        write(folder / "in" / name, image(grey, *name.split("-")))
    return cached(folder / "in", folder / "cache", RECIPE)


def test_a_checkpoint_remembers_its_modalities_and_leaves_others_out(mixed, tmp_path):
    trained_on = cached(mixed.sources[0], tmp_path / "cache", RECIPE, modality="CR,DX,SEG")
    classifier(trained_on).save(tmp_path / "model")
    loaded = dp.Classifier.load(tmp_path / "model", mean_grey())
    assert loaded.modalities == classifier(trained_on.path).modalities == ["CR", "DX"]
    with pytest.warns(UserWarning, match=r"Left out 2 images: SEG \(1\), US \(1\)"):
        assert loaded.predict(mixed)[:, 0] == pytest.approx([10, 20, 60, np.nan, np.nan], nan_ok=True)
        assert loaded.predict(mixed, pool="study") == {"1.1": pytest.approx([30])}
    with pytest.raises(dp.DicomprepError, match="no image.*US .*is for CR, DX"):
        loaded.predict(mixed, [4])
    assert classifier(mixed, modalities="us").predict(mixed, [4])[0] == pytest.approx([200])


@pytest.mark.filterwarnings("ignore:Left out")
def test_any_checkpoint_leaves_segmentations_out_and_keeps_modalities_apart(mixed):
    for model in (classifier(RECIPE), classifier(mixed)):
        assert np.isnan(model.predict(mixed)[:, 0]).tolist() == [False, False, False, True, False]
        with pytest.raises(dp.DicomprepError, match="images of US and of another.*modality="):
            model.predict(mixed, pool="patient")
        assert model.predict(mixed, pool="patient", modality="US,SEG") == {"7": pytest.approx([200])}
        lines = predictions.predict(model, [str(mixed.path)], 32, print, "study")
        found = [(line["modality"], line["images"], round(line["scores"]["grey"])) for line in lines]
        assert found == [("CR,DX", 3, 30), ("US", 1, 200)]


def test_files_and_bytes_are_scored_in_the_order_given(mixed, tmp_path):
    model, folder = classifier(RECIPE, modalities="CR,DX"), mixed.sources[0]
    clip = write(tmp_path / "clip", image([1, 2]))
    assert model.predict(image(5))[:, 0] == pytest.approx([5])
    given = [f"{folder}/DX-PA", image(5), clip, clip.read_bytes(), f"{folder}/CR-AP", clip]
    assert model.predict(given)[:, 0] == pytest.approx([60, 5, 1, 2, 1, 2, 10, 1, 2])
    with pytest.warns(UserWarning, match="Left out 2"):
        assert model.predict(folder, pool="study") == {"1.1": pytest.approx([30])}
    write(tmp_path / "cut", image(5)[:-4])
    for source, message in [
        ([clip, b"junk"], "Can't predict on bytes-1"),
        (tmp_path, "cut"),
        (mixed[:], "not ndarray"),
    ]:
        with pytest.raises(dp.DicomprepError, match=message):
            model.predict(source)


def test_filters_choose_alike_from_files_and_from_a_cache(mixed):
    for source in (mixed.sources[0], str(mixed.path)):
        notes = []
        lines = predictions.predict(
            classifier(RECIPE), [source], 32, notes.append, modality="CR,US", where="ViewPosition!=AP"
        )
        assert [(line["path"], line["row"] is None) for line in lines] == [
            (name, source in mixed.sources) for name in ("CR-PA", "US-")
        ]
        assert notes == ["Left out 3 images: by the filters (3)."]
    with pytest.raises(dp.DicomprepError, match="--tag StationName"):
        predictions.predict(classifier(RECIPE), [str(mixed.path)], 32, print, where="StationName=A")


def test_the_commands_scores_name_the_row_and_the_model(mixed, weights, tmp_path):
    path = tmp_path / "chest.safetensors"
    dp.Classifier(dp.load_resnet(weights, 2), mixed, dp.BatchTransform(), "ab", modalities="CR,DX").save(path)
    result = cli("predict", path, mixed.path, "--where", "ViewPosition!=AP", "--modality", "CR,DX,US")
    assert "Left out 3 images: by the filters (2), US (1). The model is for CR, DX." in result.stderr
    found = [(line["row"], line["model"], line["model_sha256"]) for line in csv.DictReader(io.StringIO(result.stdout))]
    assert found == [(row, path.name, hashlib.sha256(path.read_bytes()).hexdigest()) for row in "12"]
