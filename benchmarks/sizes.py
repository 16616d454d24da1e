"""How much work each benchmark does. `--size` picks a preset for the device, and `--set` changes one field."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The defaults are the full sizes for a CPU."""

    case_seconds: float = 1800  # after which a case is abandoned
    repeat_seconds: float = 2  # a shorter run is mostly noise, so it is timed again
    # Attacks. PGD takes 50 steps at every size.
    model: str = "standard"  # or fast-at, or one of benchmarks/published.py, which brings its own images
    cpu_time: bool = False  # in place of wall time, for one thread of a busy machine
    half_eps: float | None = None  # in place of the eps that half the images survive
    exact_peers: bool = False  # keep peers from TF32, in which they lose narrow wins; for comparing strength
    pgd_images: int = 256
    images: int = 128
    slow_images: int = 8  # for ART's CW and EAD, which take minutes on more
    steps: int = 100
    single_run_steps: int = 100  # of FMN and sigma-zero, which have no rounds or targets to multiply them
    searches: int = 9
    queries: int = 5000
    panel_images: int | None = None  # for `auto`, in place of each model's own number
    photos: int = 16  # for the pretrained networks at 224 pixels
    # Algorithms 2 to 4.
    block: int = 4
    sweeps: int = 10
    key_images: int = 128
    # Training.
    epochs: int = 2
    train_images: int = 50_000
    test_images: int = 2000
    # Runs by the command line.
    matrix_images: int = 500
    long_run_images: int = 2000
    # The share of the device that ResNet-18 uses.
    matrix_side: int = 2048
    busy_batch: int = 128
    busy_steps: int = 4
    # The survey.
    survey_seconds: float = 60
    survey_network: str = "small"  # the smaller the network, the more all other costs show
    survey_train_images: int = 2048
    few: int = 8
    many: int = 512  # at 32 pixels; an eighth as many at 224, and likewise for training
    variants: bool = True  # every registry entry of a defense, and not only the first
    wide_shell: bool = True  # every defense and attack by the command line too, and not only one of each


_CPU = Sizes()
_GPU = replace(
    _CPU,
    pgd_images=1024,
    images=1024,
    slow_images=32,
    epochs=10,
    test_images=10_000,
    matrix_images=10_000,
    long_run_images=10_000,
    matrix_side=8192,
    busy_batch=512,
    busy_steps=20,
    survey_network="resnet20",
    many=2048,
)
_SHORT_CPU = replace(
    _CPU,
    case_seconds=90,
    repeat_seconds=1,
    pgd_images=64,
    images=32,
    slow_images=4,
    steps=20,
    searches=5,
    queries=200,
    block=2,
    sweeps=3,
    epochs=1,
    train_images=3072,
    test_images=500,
    matrix_images=48,
    long_run_images=1200,
    busy_steps=2,
    survey_seconds=3,
    survey_train_images=512,
    many=128,
    variants=False,
    wide_shell=False,
)
_SHORT_GPU = replace(
    _GPU,
    case_seconds=25,
    repeat_seconds=0.4,
    images=512,
    slow_images=8,
    steps=30,
    searches=5,
    queries=400,
    sweeps=2,
    epochs=1,
    test_images=2000,
    matrix_images=1000,
    survey_seconds=2,
    survey_network="small",
    survey_train_images=1024,
    many=1024,
    variants=False,
    wide_shell=False,
)
_TINY = replace(
    _SHORT_CPU,
    repeat_seconds=0,
    pgd_images=8,
    photos=2,
    images=4,
    slow_images=2,
    steps=10,
    single_run_steps=10,
    searches=1,
    queries=10,
    sweeps=1,
    key_images=16,
    train_images=256,
    test_images=32,
    matrix_images=2,
    long_run_images=4,
    matrix_side=256,
    busy_batch=4,
    survey_seconds=1,
    survey_train_images=256,
    few=2,
    many=16,
)

PRESETS = {
    "tiny": {"cpu": _TINY, "cuda": _TINY},  # shows only that everything runs
    "short": {"cpu": _SHORT_CPU, "cuda": _SHORT_GPU},
    "full": {"cpu": _CPU, "cuda": _GPU},
}
