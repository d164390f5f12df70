"""Every format but text tables, the faults of paths, and writing."""

import bz2
import gzip
import lzma
import pickle
import sys
import zipfile

import h5py
import numpy as np
import polars as pl
import pytest
import scipy.io
import scipy.sparse as sp
from PIL import Image
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from optdsl.data import libsvm, read, write_atomically, write_image
from optdsl.errors import DataError

MATRIX = np.array([[1.5, 0, 2], [0, 0, -3]])


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, content):
    with open(name, "wb") as file:
        file.write(content)
    return name


def test_numpy_files():
    np.save("a.npy", MATRIX)
    np.savez("b.npz", A=MATRIX, tau=0.5)
    sp.save_npz("c.npz", sp.coo_matrix(MATRIX))
    assert np.array_equal(read("a.npy"), MATRIX)
    assert {name: value.tolist() for name, value in read("b.npz").items()} == {
        "A": MATRIX.tolist(),
        "tau": 0.5,
    }
    assert np.array_equal(read("c.npz").toarray(), MATRIX)


def test_pickles_are_refused():
    np.save("objects.npy", np.array([{}], object))
    np.savez("objects.npz", A=np.array([{}], object))
    for name in ("objects.npy", "objects.npz", save("a.pkl", b"(l."), save("a.npy", pickle.dumps(MATRIX))):
        with pytest.raises(DataError, match="pickle"):
            read(name)


def test_matlab_version_5():
    cells = np.array([np.array([0.0, 1]), np.array([2.0])], object)
    variables = {"A": MATRIX, "S": sp.csc_array(MATRIX), "tau": 0.5, "on": MATRIX > 0, "z": MATRIX * 1j}
    scipy.io.savemat("a.mat", variables | {"s": {"f": MATRIX}, "G": cells})
    loaded = read("a.mat")
    for name in ("A", "tau", "on", "z"):
        assert np.array_equal(loaded[name], variables[name])
    assert loaded["on"].dtype == bool
    assert np.array_equal(loaded["S"].toarray(), MATRIX) and np.array_equal(loaded["s_f"], MATRIX)
    assert [group.tolist() for group in loaded["G"]] == [[0, 1], [2]]


def test_matlab_version_7_3(monkeypatch):
    sparse = sp.csc_array(MATRIX)
    with h5py.File("a.mat", "w", userblock_size=512) as file:
        file["A"] = MATRIX.T
        file["S/data"], file["S/ir"], file["S/jc"] = sparse.data, sparse.indices.astype("u8"), sparse.indptr
        file["A"].attrs["MATLAB_class"] = file["S"].attrs["MATLAB_class"] = np.bytes_("double")
        file["S"].attrs["MATLAB_sparse"] = 2
    with open("a.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    loaded = read("a.mat")
    assert np.array_equal(loaded["A"], MATRIX) and np.array_equal(loaded["S"].toarray(), MATRIX)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(DataError, match=r"optdsl\[matlab\]"):
        read("a.mat")


def test_matrix_market():
    text = b"%%MatrixMarket matrix coordinate real symmetric\n% note\n2 2 2\n1 1 4\n2 1 -1.5\n"
    assert read(save("a.mtx", text)).toarray().tolist() == [[4, -1.5], [-1.5, 0]]
    with pytest.raises(DataError, match="a.mtx"):
        read(save("a.mtx", text.replace(b"2 1 -", b"7 1 -")))


def test_parquet_leaves_out_an_unnamed_index():
    pl.DataFrame({"x": [1.5, 2], "n": [1, 2], "__index_level_0__": [7, 9]}).write_parquet("a.parquet")
    assert read("a.parquet").matrix().tolist() == [[1.5, 1], [2, 2]]


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("BZ2", bz2), ("xz", lzma)])
def test_compressed_files(suffix, module):
    np.save("a.npy", MATRIX)
    with open("a.npy", "rb") as file:
        packed = module.compress(file.read())
    assert np.array_equal(read(save(f"a.NPY.{suffix}", packed)), MATRIX)
    with pytest.raises(DataError, match="damaged"):
        read(save(f"a.npy.{suffix}", packed[:-20]))


def test_zip_of_one_file():
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("folder/a.csv", "1,2\n3,4\n")
        archive.writestr("__MACOSX/folder/._a.csv", "")
    assert read("a.zip").tolist() == [[1, 2], [3, 4]]
    with zipfile.ZipFile("a.zip", "a") as archive:
        archive.writestr("b.csv", "1\n")
    with pytest.raises(DataError, match="holds 2 files"):
        read("a.zip")


@pytest.mark.parametrize(
    "text",
    [
        b"+1 1:1.5 3:2\n-1 3:-3\n0.5\n",
        b"1 0:1.5 2:2\n-1 2:-3\n0.5",
        b"\xef\xbb\xbf# a comment\r\n\r\n  1\t3:2e0  1:1.5 # another\r\n-1 3:-3 \r\n.5 \r\n\r\n",
        b"1 qid:1 1:1.5 3:2\n-1 qid:1 2:0 3:-3\n0.5 qid:2\n",
    ],
)
@pytest.mark.parametrize("name", ["a9", "dna.scale", "a.txt"])
def test_libsvm_spellings(text, name):
    features, labels = read(save(name, text))
    assert features.toarray().tolist() == [*MATRIX.tolist(), [0, 0, 0]]
    assert labels.tolist() == [1, -1, 0.5]
    assert read(name, width=5).features.shape == (3, 5)
    with pytest.raises(DataError, match="has 3 features, not 2"):
        read(name, width=2)


def test_libsvm_agrees_with_scikit_learn_across_chunks(monkeypatch):
    monkeypatch.setattr(libsvm, "_CHUNK_BYTES", 500)
    rng = np.random.default_rng(0)
    dump_svmlight_file(sp.random(200, 30, 0.05, rng=rng), rng.normal(size=200), "a", zero_based=False)
    (features, labels), (expected, expected_labels) = read("a"), load_svmlight_file("a")
    assert np.array_equal(features.toarray(), expected.toarray()) and np.array_equal(labels, expected_labels)


@pytest.mark.parametrize(
    "row",
    ["1 2:x", "1 2:", "1 :3", "1 7", "1 -1:3", "1 -2:3", "1 2:1 2:3", "2:1 3:1", "1,2 3:1", "1 2:nan", "1 :"],
)
def test_libsvm_faults_name_their_line(row):
    with pytest.raises(DataError, match="a, line 3"):
        read(save("a", f"1 1:1 2:1 3:1\n\n{row}\n".encode()))


@pytest.mark.parametrize("name", ["a.png", "a.TIFF"])
@pytest.mark.parametrize("shape", [(4, 5), (4, 5, 3)])
def test_images_come_back(name, shape):
    image = np.random.default_rng(0).integers(0, 256, shape) / 255
    write_image(name, image)
    assert np.array_equal(read(name), image)


def test_image_depths_and_clipping():
    Image.fromarray(np.array([[0, 65535, 13107]], np.uint16)).save("deep.png")
    assert read("deep.png").tolist() == [[0, 1, 0.2]]
    write_image("a.jpg", np.full((8, 8), 1.7))
    assert (read("a.jpg") == 1).all()
    for name, array in [("a.png", np.ones(3)), ("a.png", np.full((2, 2), np.nan)), ("a.txt", MATRIX)]:
        with pytest.raises(DataError, match="image"):
            write_image(name, array)


def test_faults_of_paths():
    save("prices.csv", b"")
    for name, message in [
        ("prices.csv", "is empty"),
        ("price.csv", "did you mean 'prices.csv'"),
        ("prices", "did you mean 'prices.csv'"),
        ("data/prices.csv", "no folder"),
        (".", "is a folder"),
    ]:
        with pytest.raises(DataError, match=message):
            read(name)


@pytest.mark.parametrize(
    "suffix", ["npy", "npz", "mat", "mtx", "xlsx", "parquet", "png", "zip", "csv", "svm"]
)
def test_damaged_files_are_data_errors(suffix):
    with pytest.raises(DataError, match=f"a.{suffix}"):
        read(save(f"a.{suffix}", np.random.default_rng(0).bytes(300)))


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "out.json"
    with write_atomically(path) as draft:
        draft.write_text("old")
    path.chmod(0o640)
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    with write_atomically(path) as draft:
        draft.write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o640)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["missing/out.json", "."])
def test_an_unwritable_place_is_a_data_error(name):
    with pytest.raises(DataError, match="cannot write"), write_atomically(name) as draft:
        draft.write_text("text")
