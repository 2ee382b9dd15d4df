import zipfile

from tests.common import ROOT, python


def test_a_wheel_finds_its_presets_samples_and_page(tmp_path):
    result = python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {"dicomprep/py.typed", "dicomprep/preview/cache.html", "dicomprep/preview/stack_viewer.js"} < set(
            wheel.namelist()
        )
        wheel.extractall(tmp_path)
    script = (
        "import dicomprep as dp; from dicomprep.disk import bundled; "
        "print(dp.Recipe.load('ct-hu').window, bundled('configs'), len(list(bundled('sample_data').rglob('*.dcm'))))"
    )
    assert python("-c", script, cwd=tmp_path).stdout.split() == ["hu", str(tmp_path / "dicomprep/configs"), "28"]
