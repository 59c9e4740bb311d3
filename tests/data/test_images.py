"""Images as people keep them: in folders, with transparency, and with the channels first."""

import jax.numpy as jnp
import numpy as np
import pytest
from cases import ENDS, ONE_NETWORK
from PIL import Image

import dmft


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def test_numbered_and_linked_folders_are_their_classes(tmp_path):
    for number in range(12):
        save(
            tmp_path / ("set" if number != 3 else "elsewhere") / f"{number}/a.png",
            np.uint8([[number]]),
        )
    (tmp_path / "set/3").symlink_to(tmp_path / "elsewhere/3")
    task = dmft.data.read_images(tmp_path / "set")
    assert task.classes == tuple(map(str, range(12)))
    np.testing.assert_allclose(task.x.ravel() * 255, task.labels, atol=1e-4)
    (tmp_path / "set/4/loop").symlink_to(tmp_path / "set")
    with pytest.raises(ValueError, match="link to a folder that holds it"):
        dmft.data.read_images(tmp_path / "set")
    (tmp_path / "elsewhere").rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="which is missing"):
        dmft.data.read_images(tmp_path / "set")


def test_transparent_pixels_show_the_background(tmp_path):
    save(tmp_path / "a/1.png", np.uint8([[[0, 0, 0, 255], [0, 0, 0, 0]]]))
    with pytest.raises(ValueError, match='pass `background="white"`'):
        dmft.data.read_images(tmp_path)
    assert dmft.data.read_images(tmp_path, gray=True, background="white").x.tolist() == [[[0, 1]]]
    save(tmp_path / "a/1.png", np.uint8([[[255, 255], [255, 0]]]))
    assert dmft.data.read_images(tmp_path).x.tolist() == [[[1, 0]]]


@pytest.mark.parametrize("value", [100_000, -1])
def test_pixels_of_unknown_scale_are_refused(tmp_path, value):
    save(tmp_path / "a/1.tif", np.uint16([[0, 65535]]))
    assert dmft.data.read_images(tmp_path).x.tolist() == [[[0, 1]]]
    save(tmp_path / "a/1.tif", np.int32([[0, value]]))
    with pytest.raises(ValueError, match="scale is unknown"):
        dmft.data.read_images(tmp_path)


def both_layouts(shape, **options):
    x = np.random.default_rng(0).normal(size=(4, *shape))
    layouts = ((x, None), (np.moveaxis(x, -1, 1), options.get("channel_axis")))
    return [
        dmft.Task(x, labels=[0, 1] * 2, test=(x, [0, 1] * 2), channel_axis=a) for x, a in layouts
    ]


@pytest.mark.parametrize("sequence", [dmft.data.rotated, dmft.data.permuted])
@pytest.mark.parametrize(
    ("shape", "axis"), [((8, 8, 1), None), ((6, 9, 3), None), ((8, 8, 13), None), ((3, 3, 3), 1)]
)
def test_a_sequence_keeps_the_channels_where_they_are(sequence, shape, axis):
    last, first = (sequence(task)[1] for task in both_layouts(shape, channel_axis=axis))
    np.testing.assert_allclose(jnp.moveaxis(first.test.x, 1, -1), last.test.x, atol=1e-6)


def test_a_convolution_finds_the_channels():
    training = dmft.GradientDescent(learning_rate=0.1, steps=2)
    solver, network = ONE_NETWORK, dmft.CNN(depth=1, batch_norm=False)
    tasks = both_layouts((8, 8, 3))
    last, first = (dmft.solve(network, task, training, solver, record=ENDS) for task in tasks)
    np.testing.assert_allclose(first.test_outputs, last.test_outputs, atol=1e-6)
    with pytest.raises(ValueError, match="one order of axes"):
        dmft.solve(dmft.MLP(), tasks, training)


def folders(root, *names):
    for name in names:
        save(root / name / "1.png", np.uint8([[len(name)]]))
    return root


@pytest.mark.parametrize(
    ("train", "test"), [("training", "testing"), ("seg_train", "seg_test"), ("Train", "holdout")]
)
def test_held_out_images_under_other_names(tmp_path, train, test):
    task = dmft.data.read_images(folders(tmp_path, f"{train}/a", f"{train}/b", f"{test}/b"))
    assert (task.classes, task.test.labels.tolist()) == (("a", "b"), [1])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train/a extra/a", "extra holds images that would not be read"),
        ("train/a test/a val/a valid/a", "valid holds images that would not be read"),
        ("train/a test/a test/b", "is in no class of training"),
        ("train/a test/A", "is in no class of training"),
        ("a b test/a", "test seems held out"),
        ("train test", "test seems held out"),
    ],
)
def test_held_out_images_are_never_dropped_or_trained_on(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        dmft.data.read_images(folders(tmp_path, *names.split()))


def test_a_train_may_be_a_vehicle(tmp_path):
    assert dmft.data.read_images(folders(tmp_path, "bus", "train")).classes == ("bus", "train")
