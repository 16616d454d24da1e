"""`bench pack` and `bench rejudge`: an honest bundle is confirmed elsewhere, and no other is."""

import io
import os
import pickle
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from bench import write_key_file
from bench.board import chance
from bench.config.catalog import Registry
from bench.config.matrix import COMMAND_LINE
from bench.config.protocols import read_protocol
from tests.bench.board.submitter import DEFENSE, IMAGES, OUTCOMES, Lab, Submission, board, study
from tests.bench.command import bench
from tests.bench.tiny import NOISY

WEIGHTS = "model/trained/0.safetensors"


def test_a_result_that_ran_without_saved_images_is_confirmed_from_another_folder(packed, mine):
    (row,) = packed[1].query("attack == 'worst-case'").itertuples()
    outcomes = mine.outcomes()
    assert outcomes["index"].tolist() == list(range(60)) and 0 < row.robust_acc < row.clean_acc
    assert 100 * outcomes["attacked"].mean() == pytest.approx(row.robust_acc)
    before = sorted(mine.folder.rglob("*"))
    assert f"clean {row.clean_acc:.1f}%, robust {row.robust_acc:.1f}%" in mine.rejudge()
    assert sorted(mine.folder.rglob("*")) == before


def test_swapped_weights_are_refused(mine):
    weights = load_file(mine.folder / WEIGHTS)
    save_file(weights | {"body.5.weight": weights["body.5.weight"].roll(1, 0)}, mine.folder / WEIGHTS)
    assert "its hash differs" in mine.rejudge(status=1)
    mine.rehash()
    assert "clean images are not classified as claimed" in mine.rejudge(status=1)


def test_one_edited_outcome_is_refused(mine):
    at = mine.fooled()[0]
    with mine.editing(OUTCOMES) as outcomes:
        outcomes["attacked"][at] = 1
    assert f"1 of the adversarial images are not classified as claimed, such as that with index {at};" in mine.rejudge(
        status=1
    )


@pytest.mark.parametrize(
    "value", [lambda x: x + (8.1 if x < 0.5 else -8.1) / 255, lambda x: np.nan], ids=["far", "nan"]
)
def test_an_image_outside_the_ball_is_refused(mine, value):
    images = mine.images()
    images[7, 0, 0, 0] = value(mine.sources()[7, 0, 0, 0])
    mine.replace_images(images)
    assert "the threat does not permit its images" in mine.rejudge(status=1)


@pytest.mark.full
def test_a_weak_attack_is_refused(mine):
    mine.withhold(mine.fooled())
    assert "a fresh `auto` fooled" in mine.rejudge(status=1)
    assert board(status=1) == {}


def test_a_known_protocol_is_judged_on_the_maintainers_data(mine):
    data = dict(np.load("data.npz"))
    np.savez("data.npz", **data | {"y_test": np.roll(data["y_test"], 1)})
    assert "its images are not those of the data set" in mine.rejudge(status=1)


@pytest.mark.full
def test_a_difference_at_the_boundary_is_put_down_to_rounding(mine):
    """Halving the step from a source to its adversarial image ends at two images that another machine may confuse."""
    network = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 3, padding=1),
        torch.nn.BatchNorm2d(4),
        *(torch.nn.ReLU(), torch.nn.Identity(), torch.nn.Flatten(), torch.nn.Linear(256, 4)),
    ).eval()
    weights = load_file(mine.folder / WEIGHTS)
    network.load_state_dict({name[5:]: value for name, value in weights.items() if name.startswith("body.")})
    at, images = mine.fooled()[0], mine.images()
    right, wrong = torch.from_numpy(mine.sources()[at]), torch.from_numpy(images[at])
    for _ in range(14):
        middle = (right + wrong) / 2
        label = network(((0.9 * middle - weights["mean"]) / weights["std"]).view(1, 3, 8, 8)).argmax()
        right, wrong = (middle, wrong) if label == mine.outcomes()["labels"][at] else (right, middle)
    images[at] = right
    mine.replace_images(images)
    assert f"robust {mine.outcomes()['attacked'].mean():.1%}" in mine.rejudge("--sample", "1")


def test_without_trust_none_of_its_code_runs(mine, monkeypatch):
    monkeypatch.setenv("WITNESS", str(witness := Path("witness").absolute()))
    assert "add --trust-code" in bench("rejudge", mine.folder, status=2)
    assert "self-reported" in board()["mine"]
    (mine.folder / "registry.yaml").write_text("defenses: {a: {use: ./model/plugins.py:Scaled}}")
    with monkeypatch.context() as patch:
        patch.chdir(mine.folder)
        assert "which submitters write" in bench("rejudge", ".", status=2)
    assert not witness.exists()
    mine.rejudge("--sample", "1")
    assert witness.exists()


@pytest.mark.full
def test_code_that_exits_confirms_nothing(mine):
    (mine.folder / "model/helpers/levels.py").write_text(
        "class Exit:\n    __rmul__ = lambda *_: exit(0)\nLEVELS = Exit()"
    )
    mine.rehash()
    mine.rejudge(status=2)
    assert "self-reported" in board()["mine"]


def listing(name):
    def edit(mine):
        with mine.editing("bundle.json") as manifest:
            manifest["files"][name] = manifest["files"][WEIGHTS]

    return edit


def naming(path):
    def edit(mine):
        file = mine.folder / "model/registry.yaml"
        file.write_text(file.read_text().replace("./trained/0.safetensors", path))
        mine.rehash()

    return edit


def claiming(**settings):
    def edit(mine):
        with mine.editing("bundle.json") as manifest:
            manifest["results"][0]["protocol"] |= settings

    return edit


def counting(**columns):
    def edit(mine):
        with mine.editing(OUTCOMES) as outcomes:
            outcomes |= columns

    return edit


def marking(mine):
    with mine.editing("bundle.json") as manifest:
        manifest["verified"] = True


def growing(mine):
    with (mine.folder / "large").open("wb") as file:
        file.truncate(2**31)


@pytest.mark.parametrize(
    ("edit", "status", "message"),
    [
        *((listing(name), 2, "could leave") for name in ("../data.npz", "/data.npz", "model/../../x", "a\\b", "C:x")),
        *((naming(path), 2, "could leave") for path in ("../../../data.npz", "/data.npz", "~/w.pt", "a/../../b")),
        (lambda mine: (mine.folder / "model/link").symlink_to(Path("data.npz").absolute()), 2, "is a link"),
        (lambda mine: os.mkfifo(mine.folder / "pipe"), 2, "special file"),
        (lambda mine: (mine.folder / IMAGES).unlink(), 1, "is missing"),
        (growing, 2, "over the limit of 2 GiB"),
        (marking, 2, "verified: Extra inputs"),
        (claiming(effort=0.01), 1, "has another effort"),
        (claiming(threat={"knows": ["key", "weights"], "eps": 0.01}), 1, "has another threat"),
        (claiming(name="../small"), 2, "a protocol's name"),
        (counting(attacked=[2] * 60), 1, "is impossible"),
        (counting(clean=[1] * 59), 1, "one outcome for each"),
    ],
)
def test_what_needs_no_model_is_refused_without_one(mine, edit, status, message):
    edit(mine)
    assert message in bench("rejudge", mine.folder, status=status)
    assert board(status=1) == {}


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("witness").absolute(),)


@pytest.mark.full
def test_no_pickle_is_run_and_no_archive_unpacked_without_bound(mine, monkeypatch):
    np.savez(mine.folder / IMAGES, index=np.arange(60), images=np.array([Touch()]))
    mine.rehash()
    assert "is not a file from numpy.savez" in mine.rejudge(status=2)
    with zipfile.ZipFile(mine.folder / IMAGES, "w", zipfile.ZIP_DEFLATED) as archive:
        np.save(content := io.BytesIO(), np.zeros(10**6, np.int64))
        archive.writestr("index.npy", content.getvalue())
    mine.rehash()
    monkeypatch.setattr("bench.board.submissions.MAX_BYTES", 10**6)
    assert "may unpack to more than" in mine.rejudge(status=2)
    (mine.folder / WEIGHTS).write_bytes(pickle.dumps(Touch()))
    mine.rehash()
    mine.rejudge(status=2)
    assert not Path("witness").exists()


@pytest.mark.full
def test_chance_is_told_from_a_lie():
    """Simulated models whose images share a draw in tens, and whose draws now and then spoil all ten."""
    rng = np.random.default_rng(0)
    rates = rng.beta(0.3, 0.3, 200)

    def draws():
        shared = rng.random((20, 20)).repeat(10, 1)
        return (shared < rates) & (rng.random((20, 20)).repeat(10, 1) > 0.05)

    def is_refused(claimed):
        return len(chance.unlikely_images(claimed, 20, fresh := draws())) or chance.is_unlikely_total(
            claimed, 20, fresh
        )

    assert not any(is_refused(draws().sum(0)) for _ in range(20))
    assert is_refused(np.minimum(draws().sum(0) + 5, 20))
    assert is_refused(np.where(rates == rates.min(), 20, draws().sum(0)))
    before = np.repeat([1.0, 0.0], 100)
    for fooled, missed, is_stronger in ((3, 0, False), (12, 0, True), (12, 8, False)):
        after = np.repeat([0.0, 1.0, 1.0, 0.0], [fooled, 100 - fooled, missed, 100 - missed])
        assert chance.is_clearly_stronger(before, after, chance.STEADY_SHARE) == is_stronger


@pytest.mark.full
def test_a_key_files_model_is_packed_without_weights_or_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lab = study(tmp_path / "lab", samples=10)
    write_key_file(key := lab.folder / "secret.key")
    lab.defend("blockwise", key_file="./secret.key", block=2)
    lab.plan(threats={})
    lab.run()
    assert "stays self-reported" in lab.pack("entries/mine")
    files = {path.name: path.read_text() for path in Path("entries").rglob("*") if path.is_file()}
    assert files.keys() == {"bundle.json", "entry.yaml", ".gitattributes", "small.json", "registry.yaml", "nets.py"}
    assert not any(key.read_text().split()[1] in text or "secret.key" in text for text in files.values())
    assert "its key is secret" in Submission("entries/mine").rejudge(status=2)
    assert "self-reported Its key is secret" in board()["mine"]


@pytest.mark.full
def test_a_secret_that_the_model_reads_is_never_packed(tmp_path):
    lab = study(tmp_path / "lab", samples=10)
    (lab.folder / ".token").write_text("private")
    write_key_file(lab.folder / "secret.key")
    lab.write("helpers/levels.py", f"LEVELS = 1\nopen('{lab.folder}/.token').close()")
    assert "has not been trained" in lab.pack(tmp_path / "mine", status=2)
    lab.run()
    assert ".token, which is outside the bundle" in lab.pack(tmp_path / "mine")
    assert not list((tmp_path / "mine").rglob(".token"))
    lab.write("helpers/levels.py", f"LEVELS = 1\nopen('{lab.folder}/secret.key').close()")
    lab.run()
    assert "holds a key file's secret" in lab.pack(tmp_path / "mine", status=2)
    assert "holds other files" in lab.pack(lab.folder, status=2)
    bench("report", "--no-images", "--out", lab.folder)
    assert "is set to --no-images" in lab.pack(tmp_path / "mine", status=2)


@pytest.mark.full
def test_a_deleted_flag_comes_back_and_packing_again_keeps_the_description(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lab = study(tmp_path / "lab", samples=20)
    lab.plugins(DEFENSE.replace("return x *", "return x.lerp(x.mean(0), 0.1) *"))
    lab.plan(threats={})
    lab.run()
    lab.pack("entries/mine")
    Path("entries/mine/entry.yaml").write_text("name: Edited")
    assert "which prevent a rank: batch-dependent" in lab.pack("entries/mine")
    with (mine := Submission("entries/mine")).editing("bundle.json") as manifest:
        manifest["results"][0]["flags"] = []
    mine.rejudge()
    row = board()["mine"]
    assert "Edited" in row and "verified" in row and "Not ranked. Flags: batch-dependent" in row


@pytest.mark.full
@pytest.mark.parametrize(
    ("entry", "threat"),
    [
        ({"use": "./plugins.py:Noisy"}, "white-box"),
        ({"use": "feature-squeezing"}, "l2"),
        ({"use": "ensemble", "blocks": [2, 2, 4]}, "white-box"),
        ({"use": "blockwise", "transforms": ["neg"], "block": 2}, "stolen-weights"),
    ],
    ids=["random", "rejecting", "ensemble", "keyed"],
)
def test_honest_defenses_of_every_kind_are_confirmed(tmp_path, monkeypatch, entry, threat):
    monkeypatch.chdir(tmp_path)
    lab = study(tmp_path / "lab", samples=30, threat=threat)
    lab.plugins(NOISY)
    lab.defend(**entry)
    lab.plan(threats={})
    lab.run(save_adversarial=True)
    assert "Nothing to compute" in lab.pack("entries/mine")
    (mine := Submission("entries/mine")).rejudge("--sample", "10")
    with mine.editing(OUTCOMES) as outcomes:
        assert min(outcomes["attacked"]) == 0
        outcomes["attacked"] = [outcomes["trials"]] * 30
    assert "adversarial images" in mine.rejudge(status=1)


@pytest.mark.full
def test_a_matrix_without_a_protocol_with_weights_at_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lab = Lab(tmp_path / "lab")
    lab.save_weights(lab.network())
    lab.bring(normalize={"mean": [0.5] * 3, "std": [0.25] * 3})
    lab.plan(samples=8, eps=[1 / 255, 8 / 255], threats={"white-box": ["fgsm"], "channel": ["fgsm"]})
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=lab.folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        lab.pack("entries/mine", "--weights-url", f"http://127.0.0.1:{server.server_port}/w.pt")
        assert not Path("entries/mine/model/w.pt").exists() and len(list(Path("entries/mine/outcomes").iterdir())) == 2
        assert "the bundle's own settings are used" in (mine := Submission("entries/mine")).rejudge()
        assert "verified" in board()["mine"]
        lab.save_weights(lab.network())
        assert "model/w.pt is not the file that was packed" in mine.rejudge(status=1)
        server.shutdown()


@pytest.mark.full
def test_the_shipped_protocols_hold_the_first_images_of_cifar10(cifar10_folder):
    registry = Registry()
    protocols = [read_protocol(registry, name, COMMAND_LINE) for name in registry.sections["protocols"]]
    source = protocols[0].source(registry, COMMAND_LINE).instance
    dataset = source.load(cifar10_folder).in_order(source.order)
    assert dataset.test.labels[:10].tolist() == [3, 8, 8, 0, 6, 6, 1, 6, 3, 1]
    assert {each.sha256 for each in protocols} == {each.images_hash(dataset) for each in protocols}
