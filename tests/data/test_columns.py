"""What a table's columns and first row are taken for."""

import warnings

import jax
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
    assert read(text, -1, header=True, classes=False).x.tolist() == [[3, 4], [2, 2], [4, 3]]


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


def test_an_example_may_equal_a_header_of_numbers(read):
    assert read("0,1,2\n0,1,2\n3,4,5\n", "2").x.tolist() == [[0, 1], [3, 4]]


ROWS = "1.5,20,u\n2,10,v\n4,40,u\n0.5,30,v\n"
EXAMPLES = [[1.5, 20], [2, 10], [4, 40], [0.5, 30]]


@pytest.mark.parametrize(
    "rows",
    [
        ROWS + "8,100,Total\n",
        ROWS + "\n8,,GRAND TOTAL:\n",
        "8,100,Summe\n" + ROWS,
        ROWS + "Total,100\n",
        ROWS.replace("4,40", "3.5,30,A total\n4,40") + "4.5,70,B total\n8,100,Total\n",
    ],
)
def test_a_total_is_no_example(read, rows):
    with pytest.warns(UserWarning, match="is a total of other rows"):
        task = read("a,b,y\n" + rows)
    assert (task.x.tolist(), task.classes) == (EXAMPLES, ("u", "v"))


@pytest.mark.parametrize("last", ["2,25,Mean", "9,170,Total", "8,100,Yhteensä", "1.3,11,SD"])
def test_a_row_that_may_be_a_summary_needs_a_choice(read, last):
    text = f"a,b,y\n{ROWS}{last}\n"
    with pytest.raises(ValueError, match=r"row 6 .*`summaries=True`"):
        read(text)
    assert read(text, summaries=True).x.tolist() == EXAMPLES
    assert len(read(text, summaries=False).x) == 5


@pytest.mark.parametrize("word", ["total", "average"])
def test_a_class_may_have_a_summarys_name(read, word):
    task = read("a,b,y\n" + ROWS.replace("v", word))
    assert (task.x.tolist(), task.classes) == (EXAMPLES, (word, "u"))
    assert len(read("a,b,y\n0,0,0\n0,1,0\n1,0,0\n1,1,1\n").x) == 4  # the last row is the sum


def test_large_numbers_that_lie_close_are_never_blurred(read, tmp_path):
    times = 1_700_000_000 + np.array([3, 10, 40, 41])
    text = "time,y\n" + "".join(f"{time},{n}.5\n" for n, time in enumerate(times))
    np.savez(tmp_path / "a.npz", time=times, y=times % 7)
    with jax.enable_x64(False):
        for blurred in (
            lambda: read(text),
            lambda: read(text, "time"),
            lambda: dmft.data.read(tmp_path / "a.npz", "y"),
        ):
            with pytest.raises(ValueError, match=r"`offsets=\{'time': 1700000000\}`"):
                blurred()
        with pytest.raises(ValueError, match="Column 'time' of `x` runs from 1700000003"):
            dmft.Task(pandas.DataFrame(dict(on=True, time=times)), np.ones(4))
        with pytest.raises(ValueError, match="Column 0 of `y` runs from 1700000003"):
            dmft.Task(np.ones(4), times.tolist())
        task = read(text, test=text, offsets=dict(time=1_700_000_000))
        assert task.x.tolist() == task.test.x.tolist() == [[3], [10], [40], [41]]
        years = read("time,y\n1600000001,0.5\n1700000001,1\n")
        np.testing.assert_allclose(years.x, [[1.6e9], [1.7e9]])
    with jax.enable_x64(True):
        assert read(text).x.ravel().tolist() == times.tolist()


def with_first_column(name, values):
    return f"{name},a,y\n" + "".join(f"{value},0.5,u\n" for value in values)


@pytest.mark.parametrize("name", ["NO", "plasma NO", "NO (ppb)", "lipid"])
@pytest.mark.parametrize("values", [(12, 31, 7), (12, 12, 7)])
def test_a_measurement_is_no_identifier(read, name, values):
    with warnings.catch_warnings(action="error"):
        assert read(with_first_column(name, values)).x[:, 0].tolist() == [*values]


@pytest.mark.parametrize(
    ("name", "values"),
    [("NO", (1, 2, 3)), ("atomic no", (8, 1, 26)), ("index", (5, 9, 2)), ("site_id", (4, 4, 9))],
)
def test_a_column_that_may_be_an_identifier_needs_a_choice(read, name, values):
    with pytest.raises(ValueError, match="may be an identifier or an input"):
        read(with_first_column(name, values))
    assert read(with_first_column(name, values), features=name).x[:, 0].tolist() == [*values]


@pytest.mark.parametrize(
    ("name", "values", "classes"),
    [
        ("y", (1, 0, 1, 1), (0, 1)),
        ("Class", (3, 1, 2, 3.0), (1, 2, 3)),
        ("true_label", (10, 9, 300, 4), (4, 9, 10, 300)),
        ("y", (1, -1, 1, 1), None),
        ("y", (120, 95, 130, 88), None),
        ("label", (0.5, 1, 0.5, 1), None),
    ],
)
def test_whole_numbers_that_are_labels_are_classes(read, name, values, classes):
    text = f"a,{name}\n" + "".join(f"0.5,{value}\n" for value in values)
    task = read(text, name)
    assert task.classes == classes
    assert [*values] == ([classes[n] for n in task.labels] if classes else task.y[:, 0].tolist())
    assert read(text, name, classes=False).y[:, 0].tolist() == [*values]


@pytest.mark.parametrize(("name", "values"), [("y", (0, 1, 2) * 2), ("label", (0, 1, -1))])
def test_a_few_whole_numbers_that_may_be_either_need_a_choice(read, tmp_path, name, values):
    np.savez(tmp_path / "a.npz", x=np.ones((len(values), 2)), **{name: values})
    with pytest.raises(ValueError, match="`classes=False`"):
        dmft.data.read(tmp_path / "a.npz", name)
    with pytest.raises(ValueError, match=r"`classes=\[.*\]` if they are labels"):
        read(f"a,{name}\n" + "".join(f"0.5,{value}\n" for value in values), name)


def test_tasks_keep_the_names_of_their_columns_while_those_hold(read):
    text = "Age,sex,Dose,y\n1,f,2,u\n3,m,6,v\n"
    task = read(text, test="y,dose,sex,AGE\nu,8,m,5\nv,2,f,1\n", categories="sex")
    names = (("Age", "Dose", "sex_f", "sex_m"), None)
    first, shuffled = dmft.data.permuted(task)
    for kept in (task, first, dmft.data.normalize(task, per_column=True), *dmft.data.split(task)):
        assert (kept._columns, kept.test._columns, kept.classes) == (names, names, ("u", "v"))
    assert shuffled._columns == shuffled.test._columns == (None, None)
    assert read("1,2,u\n3,5,v\n", -1)._columns == (None, None)

    later = read("dose,sex,age,y\n8,m,5,u\n2,f,1,v\n", categories="sex")
    later = dmft.data.normalize(later, per_column=True, fit_to=task)
    assert (later._columns, later.x.tolist()) == (names, [[3, 2, -1, 1], [-1, -1, 1, -1]])

    both = read("a,p,q\n1,2,3\n", [1, 2], test="a,q,p\n1,5,4\n")
    assert (both._columns, both.test.y.tolist()) == ((("a",), ("p", "q")), [[4, 5]])
