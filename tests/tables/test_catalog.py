import hashlib
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer

from elmtorch import InputError
from elmtorch.data import Source, catalog, load_inputs, load_samples

BODY = b"@attribute x real\n@attribute class {neg,pos}\n@data\n1.5,neg\n2.5,pos\n3.5,neg\n"
UCI = {
    "wisconsin": ("breast-cancer-wisconsin.data", 9, {"2": 458, "4": 241}, "4", 16),
    "pima": ("pima-indians-diabetes.data", 8, {"0": 500, "1": 268}, "1", 0),
    "statlog": ("heart.dat", 13, {"1": 150, "2": 120}, "2", 0),
    "hepatitis": ("hepatitis.data", 19, {"1": 32, "2": 123}, "1", 167),
    "cleveland": ("processed.cleveland.data", 13, {"0": 164, "1": 55, "2": 36, "3": 35, "4": 13}, None, 6),
}


@pytest.fixture(autouse=True)
def disable_real_downloads(monkeypatch):
    for entry in catalog.load_catalog().values():
        for release in entry.releases:
            monkeypatch.setattr(release, "url", None)


@pytest.fixture
def publish(monkeypatch):
    """Catalogue a set named "toy" at the given path of a loopback server, and give the list of requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(404 if self.path == "/gone" else 200)
            self.end_headers()
            self.wfile.write(BODY if self.path == "/good" else BODY[:-8])

        def log_message(self, *_):
            pass

    def register_release(path):
        checksum = f"sha256:{hashlib.sha256(BODY).hexdigest()}"
        release = catalog.Release("toy.arff", checksum, "pos", f"http://127.0.0.1:{server.server_port}{path}")
        entry = catalog.CatalogEntry(
            "Toy", "us", "MIT", "class", ["size", "class"], {"neg": "well", "pos": "ill"}, [release]
        )
        monkeypatch.setitem(catalog.load_catalog(), "toy", entry)
        return requests

    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield register_release
        server.shutdown()


def test_default_data_set_matches_scikit_learn():
    samples, bundled = load_samples(Source()), load_breast_cancer()
    np.testing.assert_array_equal(samples.features, bundled.data)
    assert (
        np.array(samples.schema.classes)[samples.labels].tolist()
        == bundled.target_names[bundled.target].tolist()
    )
    assert samples.schema.classes[samples.schema.positive] == "malignant"


def test_release_is_downloaded_once(publish, tmp_path):
    requests = publish("/good")
    for _ in range(2):
        samples = load_samples(Source(path="toy", folder=str(tmp_path / "sets")))
    assert requests == ["/good"] and (tmp_path / "sets/toy.arff").read_bytes() == BODY
    assert (samples.schema.classes, samples.schema.positive) == (["ill", "well"], 0)
    by_path = load_samples(Source(path=str(tmp_path / "sets/toy.arff"))).schema
    assert (by_path.classes, by_path.columns[0].name) == (["neg", "pos"], "size")


@pytest.mark.parametrize(("path", "cause"), [("/gone", "404"), ("/cut", "wrong checksum")])
def test_failed_download_names_the_url_and_the_path(publish, tmp_path, path, cause):
    publish(path)
    with pytest.raises(InputError, match=f"{cause}.*Save http.*{path} as .*toy.arff"):
        load_samples(Source(path="toy", folder=str(tmp_path)))
    assert not list(tmp_path.iterdir())


def test_file_with_another_checksum_is_not_overwritten(publish, tmp_path, monkeypatch):
    publish("/good")
    monkeypatch.setenv("ELMTORCH_DATA", str(tmp_path))
    (tmp_path / "toy.arff").write_text("mine")
    with pytest.raises(InputError, match="checksum differs"):
        load_samples(Source(path="toy"))
    assert (tmp_path / "toy.arff").read_text() == "mine"


@pytest.mark.parametrize("name", UCI)
def test_uci_files_match_their_published_counts(real_data, load_table, write_file, name):
    file, width, counts, positive, missing = UCI[name]
    path = real_data / "uci" / file
    samples = load_samples(Source(path=str(path)))
    classes, positive_index = samples.schema.classes, samples.schema.positive
    assert dict(zip(classes, np.bincount(samples.labels), strict=True)) == counts
    assert samples.features.shape[1] == width and samples.features.isnan().sum() == missing
    assert (None if positive_index is None else classes[positive_index]) == positive
    assert not any("gives the label away" in warning for warning in samples.warnings)
    # One more byte, and the file is no longer recognised.
    copy = load_table(path.read_bytes() + b"\n", file, target=1 if name == "hepatitis" else -1)
    for other in copy, load_samples(Source(path=name, folder=str(path.parent))):
        np.testing.assert_array_equal(other.features, samples.features)
        np.testing.assert_array_equal(other.groups, samples.groups)
    for schema in samples.schema, copy.schema:
        first = load_inputs(write_file(path.read_text().splitlines()[0], file), schema)
        np.testing.assert_array_equal(first.features, samples.features[:1])
        np.testing.assert_array_equal(load_inputs(path, schema).features, samples.features)
