import numpy as np
import pytest
from scipy.io import savemat

from bench.datasets.imagenet import ImageNet
from bench.errors import InputError
from tests.bench.datasets.samples import levels_and_labels

# wnid, label, and the devkit's id
VALIDATION = [("n15075141", 999, 3), ("n01440764", 0, 2), ("n02119789", 278, 1), ("n01440764", 0, 2)]


@pytest.fixture
def write_val(save):
    def write(folder, flat):
        for number, (wnid, _, _) in enumerate(VALIDATION, 1):
            save(f"{folder}/{'' if flat else wnid}/ILSVRC2012_val_{number:08d}.JPEG", 10 * number, quality=100)

    return write


def test_class_folders_get_the_standard_labels(write_val, save, tmp_path, caplog):
    write_val("imagenet/val", flat=False)
    save("imagenet/train/n02119789/n02119789_7.JPEG", 70, quality=100)
    dataset = ImageNet().load(tmp_path)
    assert levels_and_labels(dataset.test) == [(10, 999), (20, 0), (30, 278), (40, 0)]
    assert levels_and_labels(dataset.train) == [(70, 278)]
    assert (dataset.shape, len(dataset.classes), dataset.classes[278]) == ((3, 224, 224), 1000, "kit fox")
    assert "holds 4 images, not ImageNet's 50000" in caplog.text
    assert ImageNet(train=False).load(tmp_path).train is None


def test_flat_layouts_give_the_same_data(write_val, tmp_path):
    write_val("sorted/val", flat=False)
    write_val("official/val", flat=True)
    devkit = tmp_path / "official/ILSVRC2012_devkit_t12/data"
    devkit.mkdir(parents=True)
    synsets = sorted({(number, wnid) for wnid, _, number in VALIDATION})
    savemat(devkit / "meta.mat", {"synsets": np.array(synsets, [("ILSVRC2012_ID", object), ("WNID", object)])[:, None]})
    (devkit / "ILSVRC2012_validation_ground_truth.txt").write_text("".join(f"{row[2]}\n" for row in VALIDATION))
    write_val("kaggle/ILSVRC/Data/CLS-LOC/val", flat=True)
    rows = [f"ILSVRC2012_val_{number:08d},{row[0]} 1 2 3 4 \n" for number, row in enumerate(VALIDATION, 1)]
    (tmp_path / "kaggle/LOC_val_solution.csv").write_text("ImageId,PredictionString\n" + "".join(reversed(rows)))
    assert len({ImageNet(tmp_path / name).load(tmp_path).digest for name in ("sorted", "official", "kaggle")}) == 1


def test_what_is_missing_is_named(write_val, tmp_path):
    with pytest.raises(InputError, match="val is missing"):
        ImageNet().load(tmp_path)
    write_val("imagenet/val", flat=True)
    with pytest.raises(InputError, match="unpack ILSVRC2012_devkit_t12"):
        ImageNet().load(tmp_path)
