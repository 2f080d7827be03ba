import time

import numpy as np
import pytest

from dalle_collab.data import HELD_OUT, Dataset, Tokenizer, downloads, stores
from dalle_collab.data.shards import to_table
from dalle_collab.util.errors import UserError
from tests.data.datasets import extend_dataset, files_in, numbered_dataset, one_pass, reader_of, write_2021
from tests.support.hub import TOKEN, Hub
from tests.support.server import Response, Server, serve_bytes

ROWS = list(range(20))


class Site(Server):
    """Serves files under /bucket/ as a web server does, and as S3 does."""

    def __init__(self, files):
        super().__init__()
        self.files = files

    def respond(self, request):
        name = request.path.removeprefix("/bucket").lstrip("/")
        if name in self.files:
            return serve_bytes(request, self.files[name], {"ETag": '"1"'})
        if "list-type" in request.query:
            names = [name for name in self.files if name.startswith(request.query.get("prefix", ""))]
            rows = "".join(f"<Contents><Key>{n}</Key><Size>{len(self.files[n])}</Size></Contents>" for n in names)
            return Response(
                200, f"<ListBucketResult><KeyCount>{len(names)}</KeyCount>{rows}</ListBucketResult>".encode()
            )
        if not name:
            links = "".join(f'<a href="{name}">file</a>' for name in self.files)
            return Response(200, links.encode(), {"Content-Type": "text/html"})
        return Response(404)

    def downloads_of(self, name):
        return sum(request.method == "GET" and request.path.endswith(name) for request in self.requests)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return numbered_dataset(tmp_path_factory.mktemp("numbered"))


@pytest.fixture
def site(folder, monkeypatch):
    monkeypatch.setattr(downloads, "FIRST_PAUSE_SECONDS", 0.001)
    with Site(files_in(folder)) as site:
        site.address = f"{site.url}/bucket"
        yield site


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as hub:
        hub.attach(monkeypatch, tmp_path)
        yield hub


@pytest.fixture
def s3(site, monkeypatch, tmp_path):
    pytest.importorskip("s3fs")
    settings = {
        "ENDPOINT_URL": site.url,
        "ACCESS_KEY_ID": "id",
        "SECRET_ACCESS_KEY": "key",
        "CONFIG_FILE": tmp_path / "no",
    }
    for name, value in (settings | {"EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", str(value))


@pytest.fixture(params=["web", "hub", "s3"])
def publish(request, site):
    """Puts files somewhere, and gives their address."""

    def publish(files):
        site.files = files
        if request.param == "hub":
            nested = {f"in/{name}": content for name, content in files.items()}
            request.getfixturevalue("hub").add("organiser/set", nested, "dataset", private=True)
            return "hf://datasets/organiser/set/in"
        if request.param == "s3":
            request.getfixturevalue("s3")
            return "s3://bucket"
        return site.address

    return publish


def test_prepared_shards_are_the_same_from_everywhere(publish, folder, tmp_path):
    local = Dataset.open(folder, tmp_path / "one")
    remote = Dataset.open(publish(files_in(folder)), tmp_path / "other", expected_digest=local.digest)
    assert one_pass(remote) == ROWS
    assert files_in(remote.asset("codec")) == files_in(folder / "codec")


def test_a_pinned_dataset_outlives_an_append(publish, tmp_path):
    before = Dataset.open(numbered_dataset(tmp_path / "data"), tmp_path)
    extend_dataset(tmp_path / "data", [to_table([["row 99"]], np.full((1, 4), 99))])
    address = publish(files_in(tmp_path / "data"))
    after = Dataset.open(address, tmp_path)
    assert one_pass(after) == [*ROWS, 99]
    assert one_pass(Dataset.open(address, tmp_path, expected_digest=before.digest)) == ROWS
    assert after.index.extends(before.index)
    assert not before.index.extends(after.index)
    with pytest.raises(UserError, match="not the data that this run pinned"):
        Dataset.open(address, tmp_path, expected_digest="0" * 64)


def test_2021_shards_are_the_same_from_everywhere(publish, folder, tmp_path):
    write_2021(tmp_path / "old/part-0.parquet", [{}, {"NSFW": "NSFW"}, {}])
    write_2021(tmp_path / "old/validation-0.parquet", [{}])
    local = Dataset.open(tmp_path / "old", tmp_path, HELD_OUT)
    remote = Dataset.open(publish(files_in(tmp_path / "old")), tmp_path, expected_digest=local.digest)
    assert local.size == 1
    assert one_pass(remote, Tokenizer.load(folder / "tokenizer")) == [0, 2]


def test_another_peer_can_serve_the_files(folder, tmp_path):
    served = Dataset.open(folder, tmp_path / "one")

    class Peer:
        def fetch(self, name, destination):
            with served.open_file(name) as file:
                destination.write_bytes(file.read())

    assert set(served.files) == set(files_in(folder))
    assert one_pass(Dataset.open(Peer(), tmp_path / "other", expected_digest=served.digest, trusted=False)) == ROWS
    with pytest.raises(UserError, match="not the data that this run pinned"):
        Dataset.open(Peer(), tmp_path, expected_digest="0" * 64)
    with pytest.raises(FileNotFoundError):
        served.open_file("../elsewhere")


def test_errors_stalls_and_damage_are_ridden_out(site, tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "STALL_SECONDS", 0.5)
    content = site.files["train-00002.parquet"]
    site.fail("index", 502, 503)
    site.fail("train-00002", 502, Response(200, content, stall_after=10), 429, Response(200, content[::-1]))
    assert one_pass(Dataset.open(site.address, tmp_path)) == ROWS
    assert site.downloads_of("train-00002.parquet") >= 5


def test_errors_are_ridden_out_while_2021_shards_are_surveyed(site, tmp_path):
    write_2021(tmp_path / "old/part-0.parquet", [{}, {}])
    site.files = files_in(tmp_path / "old")
    site.fail("part-0", *[502] * 4)
    assert Dataset.open(site.address, tmp_path).size == 2


def test_a_server_that_stays_down_gets_one_message_without_the_password(site, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "OPENING_PATIENCE_SECONDS", 0)
    site.fail("index", *[502] * 9)
    with pytest.raises(UserError, match=f"^cannot read index.json from {site.address}: HTTP 502$"):
        Dataset.open(site.address.replace("//", "//me:secret@"), tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda old: old[::-1], "does not match its hash"), (lambda old: old * 2, "larger than"), (None, "is missing")],
)
def test_a_wrong_shard_is_refused_and_asked_for_again_later(site, tmp_path, change, message):
    reader = reader_of(Dataset.open(site.address, tmp_path))
    right = site.files.pop("train-00000.parquet")
    if change:
        site.files["train-00000.parquet"] = change(right)
    with pytest.raises(UserError, match=message):
        reader.read((0, 20))
    site.files["train-00000.parquet"] = right
    assert len(reader.read((0, 20)).text) == 20


def test_the_cache_is_used_checked_and_bounded(site, tmp_path):
    for _ in range(2):
        assert one_pass(Dataset.open(site.address, tmp_path)) == ROWS
    assert site.downloads_of(".parquet") == 3
    for path in (tmp_path / "shards").iterdir():
        path.write_bytes(b"rotten")
    limit = len(site.files["train-00002.parquet"])
    assert one_pass(Dataset.open(site.address, tmp_path, cache_bytes=limit)) == ROWS
    assert 0 < sum(map(len, files_in(tmp_path / "shards").values())) <= limit


def test_prefetching_downloads_before_the_read(site, tmp_path):
    reader = reader_of(Dataset.open(site.address, tmp_path))
    span = reader.order.shards(0)[1]
    reader.prefetch(span)
    while not site.downloads_of(".parquet"):
        time.sleep(0.01)
    assert len(reader.read(span).text) == span[1] - span[0]
    assert site.downloads_of(".parquet") == 1


def test_an_untrusted_source_reaches_nothing_local(site, folder, tmp_path):
    refusals = {
        str(folder): "local path",
        f"file://{folder}": "cannot be read from file://",
        f"simplecache::{site.address}": "cannot be read from",
        site.address: "private address",
        site.address.replace("127.0.0.1", "localhost"): "private address",
        "hf://datasets/a/b/../../../api": "not of the form",
    }
    for source, message in refusals.items():
        with pytest.raises(UserError, match=message):
            Dataset.open(source, tmp_path, trusted=False)
    assert not site.requests


def test_an_untrusted_source_cannot_redirect_inward_or_use_saved_passwords(site, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with Site({}) as outside:
        verdicts = iter([True])  # the first connection plays a public host
        monkeypatch.setattr(stores, "is_public", lambda host, real=stores.is_public: next(verdicts, real(host)))
        outside.fail("index", Response(302, headers={"Location": f"{site.address}/index.json"}))
        with pytest.raises(UserError, match="private address"):
            Dataset.open(outside.url, tmp_path, trusted=False)
    assert "authorization" not in outside.requests[0].headers
    assert not site.requests


def test_which_addresses_are_public():
    private = "127.0.0.2 10.1.2.3 192.168.0.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 ::1 fe80::1 fd00::1"
    disguised = "::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1::"
    assert not any(map(stores.is_public, f"{private} {disguised}".split()))
    assert all(map(stores.is_public, ["93.184.216.34", "2606:2800:220:1::1"]))


def test_an_untrusted_source_gets_no_hub_token(hub, folder, tmp_path):
    hub.add("organiser/open", files_in(folder), "dataset")
    hub.add("organiser/closed", files_in(folder), "dataset", private=True)
    assert one_pass(Dataset.open("hf://datasets/organiser/open", tmp_path, trusted=False)) == ROWS
    with pytest.raises(UserError, match="HTTP 401"):
        Dataset.open("hf://datasets/organiser/closed", tmp_path, trusted=False)
    assert TOKEN not in repr(hub.requests)


def test_an_untrusted_source_gets_neither_aws_keys_nor_a_private_endpoint(s3, site):
    system = stores.open_store("s3://bucket", trusted=False).system
    assert system.anon
    assert system.s3.meta.endpoint_url.endswith(".amazonaws.com")
    assert stores.open_store("s3://bucket").system.s3.meta.endpoint_url == site.url


def test_many_2021_files_cost_one_request_each_and_a_rate_limit_is_waited_out_as_told(hub, tmp_path, monkeypatch):
    write_2021(tmp_path / "one.parquet", [{}])
    hub.add("them/set", {f"part-{n}.parquet": (tmp_path / "one.parquet").read_bytes() for n in range(40)}, "dataset")
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    hub.fail("/part-7.parquet", Response(429, headers={"RateLimit": '"resolvers";r=0;t=240'}))
    assert Dataset.open("hf://datasets/them/set", tmp_path).size == 40
    assert sum("/part-" in request.path for request in hub.requests) == 41
    assert 240.5 in pauses
