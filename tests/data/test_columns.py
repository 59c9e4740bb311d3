"""What a table's columns and first row are taken for."""

import warnings

import numpy as np
import pandas
import pytest
from cases import ENDS

import dmft


@pytest.fixture
def read(tmp_path):
    def read(text, target="y", test=None, **options):
        (tmp_path / "train.csv").write_text(text)
        if test is not None:
            (tmp_path / "test.csv").write_text(test)
        return dmft.data.read(
            tmp_path / "train.csv", target, test=test and tmp_path / "test.csv", **options
        )

    return read


def test_task_ids_are_one_task_if_they_are_one_number(read, tmp_path):
    tasks = read("t,a,y\n1,5,0\n2,6,1\n1.0,7,1\n", task="t", test="t,a,y\n2.0,8,0\n01,9,1\n")
    assert [(t.name, t.x.tolist(), t.test.x.tolist()) for t in tasks] == [
        ("1", [[5], [7]], [[9]]),
        ("2", [[6]], [[8]]),
    ]
    with pytest.raises(ValueError, match="spell one name one way"):
        read("t,a,y\n1.1,5,0\n1.10,6,1\n", task="t")
    np.savez(tmp_path / "a.npz", x=np.eye(3), y=np.ones(3), t=[20240101.0, 20240102.0, 0.5])
    tasks = dmft.data.read(tmp_path / "a.npz", "y", task="t")
    assert [task.name for task in tasks] == ["20240101", "20240102", "0.5"]


@pytest.mark.parametrize(
    "text",
    [
        "0,1,2\n0.5,1.5,1\n2.5,3.5,0\n",
        ",0,1,2\n0,0.5,1.5,1\n1,2.5,3.5,0\n",
        "0,1,2\n0.5,1.5,a\n2.5,3.5,b\n",
        "400,410,label\n0.5,1.5,a\n2.5,3.5,b\n",
        "400,410,label\n0.5,1.5,1\n2.5,3.5,0\n",
    ],
)
def test_a_header_of_numbers_is_never_an_example(read, text):
    assert read(text, -1).x.tolist() == [[0.5, 1.5], [2.5, 3.5]]


@pytest.mark.parametrize("first", ["0,1,2", "400,410,420", "400,410,species"])
def test_a_first_row_that_may_be_either_needs_a_choice(read, first):
    text = f"{first}\n3,4,5\n2,2,5\n4,3,2\n"
    with pytest.raises(ValueError, match="pass `header=True`"):
        read(text, -1)
    assert read(text, -1, header=True).x.tolist() == [[3, 4], [2, 2], [4, 3]]


def test_a_cell_that_equals_the_targets_name_is_no_header(read):
    assert read("0,1,2\n2,7,1\n3,4,0\n", "2").x.tolist() == [[2, 7], [3, 4]]
    assert read("a,y\n1,y\n2,n\n").labels.tolist() == [1, 0]
    assert read("0,1,2\n3,4,5\n", -1, header=False).x.tolist() == [[0, 1], [3, 4]]


def test_files_that_are_read_together_share_a_decimal_mark(read):
    task = read("a;y\n1.250,5;1\n2.300;0\n", test="a;y\n2.300;1\n")
    assert (task.x.tolist(), task.test.x.tolist()) == ([[1250.5], [2300]], [[2300]])
    assert read("a;y\n2.300;1\n", test="a;y\n1.250,5;1\n").x.tolist() == [[2300]]
    assert read("a;y\n1,5;1\n", test="a,y\n2.5,1\n").test.x.tolist() == [[2.5]]
    with pytest.raises(ValueError, match=r"test\.csv: row 2, column 'a' holds '2\.300'"):
        read("a;y\n1,5;1\n", test="a;y\n2.300;1\n")


@pytest.mark.parametrize("form", ["{}%", "${}", "{} €", "-${}", "{} kg", "USD {}"])
def test_an_amount_is_no_class(read, form):
    with pytest.raises(ValueError, match=r"row 2, column 'y' holds .* remove its unit"):
        read(f"a;y\n1;{form.format(5.1)}\n2;{form.format(7)}\n")


@pytest.mark.parametrize("classes", [("+", "-"), ("<=50K", ">50K"), ("1st", "2nd"), ("1a", "2b")])
def test_short_labels_are_classes(read, classes):
    assert read("a,y\n1,{}\n2,{}\n".format(*classes)).classes == classes


def test_a_clinical_table_is_guided_to_a_model_that_learns(read):
    rng, size = np.random.default_rng(0), 120
    frame = pandas.DataFrame(
        dict(
            patient_no=10_000 + rng.permutation(size),
            age=rng.integers(20, 90, size),
            dose=rng.uniform(0.005, 0.015, size),
            count=rng.normal(10_000, 1_000, size).round(),
            sex=rng.choice(["female", "male"], size),
        )
    )
    frame["y"] = np.where(frame.dose + 0.004 * (frame.sex == "male") > 0.012, "well", "ill")
    train, test = (part.to_csv(index=False) for part in (frame[:80], frame[80:]))
    training = dmft.GradientDescent(learning_rate=1, steps=100)

    def solve(task):
        return dmft.solve(dmft.MLP(richness=0), task, training, dmft.Exact(), record=ENDS)

    with pytest.warns(UserWarning, match="'patient_no' is left out"):
        with pytest.raises(ValueError, match=r"pass `categories=\['sex'\]`"):
            read(train, test=test)
        task = read(train, test=test, categories="sex")
    assert task.x[:, 3:].tolist() == [[s == "female", s == "male"] for s in frame.sex[:80]]
    with pytest.warns(UserWarning) as caught:
        solve(dmft.data.normalize(task))
    assert ["per_column=True" in str(caught[0].message), "constant" in str(caught[1].message)] == [
        1,
        1,
    ]

    standard, raw = dmft.data.normalize(task, per_column=True), np.asarray(task.x, float)
    np.testing.assert_allclose(standard.test.x, (task.test.x - raw.mean(0)) / raw.std(0), atol=1e-4)
    later = dmft.data.normalize(task.test, per_column=True, fit_to=task)
    np.testing.assert_array_equal(later.x, standard.test.x)
    with warnings.catch_warnings(action="error"):
        assert solve(standard).test_accuracy[-1, 0] > 0.85


def test_a_category_that_training_never_saw_is_all_zeros(read):
    with pytest.warns(UserWarning, match="is never '7' in training"):
        task = read("site,y\n10,0\n9,1\n", test="site,y\n7,0\n9.0,1\n", categories="site")
    assert (task.x.tolist(), task.test.x.tolist()) == ([[0, 1], [1, 0]], [[0, 0], [1, 0]])
