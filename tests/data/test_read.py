"""A user's file gives what the clean file gives, or an error that names the place."""

import gzip

import numpy as np
import pandas
import pytest
from cases import tiny_imagenet
from PIL import Image

import dmft
from dmft.app._build import Builder
from dmft.app._study import read_study

CLEAN = "größe,mass,label\n1.5,-2,chat\n0.25,1e3,bär\n1234.5,0,chat\n"
X = [[1.5, -2], [0.25, 1000], [1234.5, 0]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def indexed(heading):
    rows = zip([heading, 0, 1, 2], CLEAN.splitlines(), strict=True)
    return "".join(f"{first},{rest}\n" for first, rest in rows)


SAVED = {
    "clean": CLEAN.encode(),
    "semicolons and decimal commas": EUROPEAN.encode(),
    "thousands": EUROPEAN.replace("1234", "1.234").encode(),
    "quoted decimal commas": (
        '"' + EUROPEAN.replace(";", '","').replace("\n", '"\n"')[:-1]
    ).encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "spaces after commas": CLEAN.replace(",", ", ").encode(),
    "numpy's savetxt": ("# " + CLEAN.replace(",", " ")).encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "windows": CLEAN.replace("\n", "\r\n").encode(),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "excel's hint": ("sep=;\n" + EUROPEAN).encode(),
    "title": ('Trial 3, "label noise; 2026\n\n' + CLEAN).encode(),
    "padded title": ("Results by label,,\n,,\n" + CLEAN).encode(),
    "quoted title": ('"Best" run\n' + CLEAN).encode(),
    "wrapped heading": CLEAN.replace("mass", '"mass\n(kg)"').encode(),
    "joined files": CLEAN.replace("bär\n", "bär\ngröße,mass,label\n").encode(),
    "pandas' index": indexed("").encode(),
    "pandas' index twice": indexed("Unnamed: 0").encode(),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n").encode(),
    "trailing delimiter": CLEAN.replace("\n", ",\n").encode(),
    "upper case": CLEAN.replace("label", " LABEL ").encode(),
    "no last line end": CLEAN[:-1].encode(),
    "decomposed accents": CLEAN.replace("ä", "a\u0308").encode(),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.fixture
def file(tmp_path):
    def write(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize("way", SAVED)
def test_a_table_however_it_was_saved(file, way):
    task = dmft.data.read(file(SAVED[way]), target="label")
    assert task.x.tolist() == X
    assert (task.classes, task.labels.tolist()) == (("bär", "chat"), [1, 0, 1])


def test_a_named_index_is_left_out_with_a_warning(file):
    with pytest.warns(UserWarning, match="'ID' is left out"):
        assert dmft.data.read(file(indexed("ID")), target="label").x.tolist() == X


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,y\n1,2\n,3\n", "row 3, column 'a' is empty"),
        ("a,y\n1,2\nnan,3\n", "row 3, column 'a' holds 'nan'"),
        ("a,y\n1_0,2\n", "row 2, column 'a' holds '1_0'"),
        ("a,y\n1,2\n1,3\n2,4x\n", "row 4, column 'y' holds '4x'"),
        ("a,y\n1,cat\n2,NA\n", "row 3, column 'y' holds 'NA', a missing value"),
        ("a,y\n1,cat\n2,cat.\n", "row 3, the target column has 'cat.'"),
        ("a,y\n1,cat\n2,Cat\n", "row 3, the target column has 'Cat'"),
        ("a,y\n1,2\n1,5,2\n", "row 3 has 3 cells"),
        ("a,b,y\n1,2,3\n1,2", "row 3 has 2 cells"),
        ("a;y\n1,5;2\n2.5;3\n", "row 3, column 'a' holds '2.5'"),
        ('a,y\n"1,234",2\n7,3\n', "row 2, column 'a' holds '1,234', which may have"),
        ("a;y\n1.234;2\n7;3\n", "row 2, column 'a' holds '1.234', which may have"),
        ('a,y\n1,"cat\n2,dog\n', "broken quotes"),
        ('a,y\n1,cat\n2,"cat\n3,dog\n4,dog"\n5,cat\n', "row 3 has broken quotes.*down to 5"),
        ('a,y\n1,cat\n2,"cat\n3,"dog\n', "row 3 has broken quotes"),
        ('id,a,y\n"p,1,cat\nq",2,dog\n', "row 2 has broken quotes"),
        ('a,y\n1,cat\n2,cat"\n', "row 3, the target column has 'cat\"'"),
        ('a,b,y\n1,2,"cat\nor dog"\n', "row 2, the target column .* line break"),
        ("a,y,y\n1,2,3\n", "2 columns named 'y'"),
        ("a,yy\n1,2\n", "Did you mean 'yy'"),
        ("a,y\n", "no rows"),
        ("", "no header"),
    ],
)
def test_what_is_unclear_names_its_place(file, text, message):
    with pytest.raises(ValueError, match=message):
        dmft.data.read(file(text), target="y")


def test_files_share_a_vocabulary_and_an_order_of_columns(file):
    paths = [file("a,b,y\n1,2,dog\n", "one.csv"), file("Y;B;A\nant;4;3\ncat;6;5\n", "two.csv")]
    first, second = dmft.data.read(paths, target="y")
    assert first.classes == second.classes == ("ant", "cat", "dog")
    assert (first.name, first.y.tolist()) == ("one", [[0, 0, 1]])
    assert second.x.tolist() == [[3, 4], [5, 6]]


def test_a_task_column_splits_a_table_and_its_test_set(file):
    train = file("day,a,y\nwed,1,0\nmon,2,1\nwed,3,2\n")
    test = file("day,a,y\nmon,8,1\nwed,9,0\n", "test.csv")
    wed, mon = dmft.data.read(train, target="y", task="Day", test=test, classes=3)
    assert (wed.name, wed.x.tolist(), wed.labels.tolist()) == ("wed", [[1], [3]], [0, 2])
    assert (wed.test.x.tolist(), mon.test.x.tolist()) == ([[9]], [[8]])


@pytest.mark.parametrize("header", ["", "a,b,c\n", "A title\na,b,c\n"])
def test_columns_by_number(file, header):
    task = dmft.data.read(file(header + "1,2,3\n4,5,6\n"), target=-1)
    assert (task.x.tolist(), task.y.tolist()) == ([[1, 2], [4, 5]], [[3], [6]])


def test_numpy_files(tmp_path):
    images = np.arange(247, 255, dtype=np.uint8).reshape(2, 2, 2)
    np.savez(tmp_path / "a.npz", X=images, y=np.array(["b", "a"]), notes=np.zeros((3, 3)))
    task = dmft.data.read(tmp_path / "a.npz", target="Y")
    assert (task.x.tolist(), task.labels.tolist()) == (images.tolist(), [1, 0])
    np.save(tmp_path / "b.npy", np.asfortranarray(np.array(X, ">f8")))
    assert dmft.data.read(tmp_path / "b.npy", target=0).x.tolist() == [[-2], [1000], [0]]
    np.savez(tmp_path / "c.npz", x=np.array([{}, {}]), y=np.ones(2))
    with pytest.raises(ValueError, match="pickle is never loaded"):
        dmft.data.read(tmp_path / "c.npz", target="y")
    whole = (tmp_path / "a.npz").read_bytes()
    for length in range(0, len(whole), 37):
        (tmp_path / "cut.npz").write_bytes(whole[:length])
        with pytest.raises(ValueError, match="not a whole"):
            dmft.data.read(tmp_path / "cut.npz", target="y")


@pytest.mark.parametrize("encoding", ["cp1252", "cp1251", "shift_jis", "utf-16", "utf-16-le"])
def test_text_is_utf_8_or_in_the_encoding_given(file, encoding):
    classes = ("bär", "öl") if encoding == "cp1252" else ("да", "нет")
    path = file("a,y\n1,{1}\n2,{0}\n".format(*classes).encode(encoding))
    with pytest.raises(ValueError, match=r"table\.csv is not text in utf-8.*`encoding="):
        dmft.data.read(path, "y")
    task = dmft.data.read(path, "y", encoding=encoding)
    assert (task.classes, task.labels.tolist()) == (classes, [1, 0])


def test_a_note_may_run_over_lines(file):
    text = 'a,note,y\n1,"wet, cold\nand dark",0.5\n2,dry,{}\n'
    assert dmft.data.read(file(text.format(2)), "y", features="a").y.tolist() == [[0.5], [2]]
    with pytest.raises(ValueError, match="row 4, column 'y'"):
        dmft.data.read(file(text.format("2x")), "y", features="a")


FRAME = pandas.DataFrame(
    dict(day=[1, 2, 1], a=[1.234, 1e-7, 2], sick=[True, False, True], y=["b", "a", "b"])
)
WRITERS = {
    "index.xlsx": lambda path: FRAME.to_excel(path),
    "inset.xlsx": lambda path: FRAME.to_excel(path, index=False, startrow=2, startcol=1),
    "plain.parquet": lambda path: FRAME.to_parquet(path),
    "index.parquet": lambda path: FRAME.set_index("day").to_parquet(path),
    "shuffled.parquet": lambda path: FRAME.set_axis([7, 0, 3]).to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_typed_tables(tmp_path, file, name):
    pytest.importorskip("openpyxl" if name.endswith("xlsx") else "pyarrow")
    WRITERS[name](tmp_path / name)
    # Beside this file 1.234 would be a thousand, were it text.
    test = file("y;sick;a;day\na;0;1.000,5;1\nb;1;3;2\n")
    one, two = dmft.data.read(tmp_path / name, "y", task="day", test=test)
    np.testing.assert_array_equal(one.x, np.array([[1.234, 1], [2, 1]], one.x.dtype))
    np.testing.assert_array_equal(two.x, np.array([[1e-7, 0]], two.x.dtype))
    assert (one.labels.tolist(), one.test.x.tolist()) == ([1, 1], [[1000.5, 0]])


def test_a_workbooks_sheets_gaps_and_numbers_typed_as_text(tmp_path):
    pytest.importorskip("openpyxl")
    path = tmp_path / "book.xlsx"
    with pandas.ExcelWriter(path) as book:
        for sheet, a in dict(gap=[1, None], text=[1.234, "2,5"]).items():
            pandas.DataFrame(dict(a=a, y=["u", "v"])).to_excel(book, sheet_name=sheet, index=False)
    for sheet, message in ((None, "`sheet=`"), ("gap", "row 3, column 'a'"), ("text", "decimal=")):
        with pytest.raises(ValueError, match=message):
            dmft.data.read(path, "y", sheet=sheet)
    task = dmft.data.read(path, "y", sheet="text", decimal=",")
    np.testing.assert_allclose(task.x, [[1.234], [2.5]])


def test_a_study_passes_on_the_arguments(file, tmp_path):
    file("time,y\n1700000001,ä\n1700000002,ö\n".encode("cp1252"))
    keys = 'path = "table.csv"\ntarget = "y"\nencoding = "cp1252"\noffsets = {time = 1700000000}'
    study = read_study(file(f"[data]\n{keys}\n[training]\nlearning_rate = 1\nsteps = 1", "s.toml"))
    (task,) = Builder(tmp_path, set())(study.settings).tasks
    assert (task.x.tolist(), task.classes) == ([[1], [2]], ("ä", "ö"))


def test_a_folder_of_images(tmp_path):
    for part, name, shade in (("train", "b", 255), ("train", "a/deep", 51), ("test", "b", 0)):
        (tmp_path / part / name).mkdir(parents=True)
        Image.new("RGB" if shade else "L", (4, 2), (shade, 0, 0) if shade else 0).save(
            tmp_path / part / name / "1.PNG"
        )
    (tmp_path / "train" / ".DS_Store").write_text("")
    task = dmft.data.read_images(tmp_path)
    assert (task.classes, task.x.shape, task.test.labels.tolist()) == (
        ("a", "b"),
        (2, 2, 4, 3),
        [1],
    )
    np.testing.assert_allclose(task.x[:, 0, 0], [[0.2, 0, 0], [1, 0, 0]])
    Image.new("L", (3, 3)).save(tmp_path / "train" / "b" / "2.png")
    with pytest.raises(ValueError, match=r"2\.png is 3 × 3 pixels"):
        dmft.data.read_images(tmp_path)
    assert dmft.data.read_images(tmp_path, size=2, gray=True).x.shape == (3, 2, 2)
    (tmp_path / "train" / "b" / "3.jpg").write_text("not an image")
    with pytest.raises(ValueError, match=r"3\.jpg cannot be read"):
        dmft.data.read_images(tmp_path, size=2)


def test_tiny_imagenet_is_tested_on_its_annotated_images(tmp_path):
    with pytest.warns(UserWarning, match="test is left out"):
        task = dmft.data.read_images(tiny_imagenet(tmp_path))
    assert (len(task.x), task.test.labels.tolist(), task.validation) == (12, [3, 2, 1, 0], None)
    np.testing.assert_allclose(task.test.x[:, 0, 0, 0] * 255, 20 * task.test.labels, atol=1)
    (tmp_path / "test" / "images").rename(tmp_path / "test" / "n1")
    task = dmft.data.read_images(tmp_path)
    assert (task.test.labels.tolist(), task.validation.labels.tolist()) == ([1] * 4, [3, 2, 1, 0])
    for path in (tmp_path / "test" / "n1").iterdir():
        path.unlink()
    with pytest.raises(ValueError, match="test holds no images"):
        dmft.data.read_images(tmp_path)
