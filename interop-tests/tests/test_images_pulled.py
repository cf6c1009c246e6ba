"""Pulling from Debian's docker-registry, and from a registry that misbehaves."""

import contextlib
import json
import os
import pty
import shutil
import subprocess
import termios

import pytest

from harness.hub import BINARY, eventually
from harness.images import BUSYBOX, Layout, agent, digest
from harness.partner import output
from harness.registry import BASIC, PASSWORD, USER, Mirror, Registry, TokenService, htpasswd, settings
from harness.upstream import certificates

LOGIN = f'username = "{USER}"\nsecret = "registry"\n'
PLAIN = "plain_http = true\n"


@pytest.fixture(scope="module")
def registry(tmp_path_factory, needs):
    tools = all(map(shutil.which, ["docker-registry", "skopeo", "htpasswd", BUSYBOX]))
    needs(tools, "Debian's docker-registry, skopeo, apache2-utils and busybox-static")
    folder = tmp_path_factory.mktemp("registry")
    with Registry(folder, folder / "storage") as server:
        yield server


@pytest.fixture
def layout(tmp_path, registry):
    return Layout(tmp_path / "layout")


@pytest.fixture
def mirror(layout):
    layout.saying("mirrored")
    with Mirror(layout) as server:
        yield server


def said(hub):
    return hub.cli("run", "a", "x").stdout.strip()


def refused(hub, *names, status=1):
    message = hub.cli("image", "pull", *names, status=status).stderr
    assert hub.cli("image", "list", "--json").stdout.strip() == "[]"
    assert PASSWORD not in message
    return message


def layers(mirror):
    return [blob["digest"] for blob in mirror.layout.read(mirror.layout.top)["layers"]]


@pytest.mark.parametrize(
    "name, options, kind",
    [
        ("oci", [], "layer.v1.tar+gzip"),
        ("docker", ["--format", "v2s2"], "rootfs.diff.tar.gzip"),
        ("zstd", ["--dest-compress-format", "zstd"], "layer.v1.tar+zstd"),
        ("chunked", ["--dest-compress-format", "zstd:chunked"], "layer.v1.tar+zstd"),
    ],
)
def test_an_index_in_each_format(new_hub, registry, layout, name, options, kind):
    layout.index(layout.saying("foreign", "s390x"), layout.saying(name))
    image = registry.push(layout, f"formats/{name}:1", *options)
    hub = new_hub(settings(registry.address) + agent(image))
    assert said(hub) == name
    root = hub.log(kind="sandbox")[0]["root"][7:]
    manifest = registry.storage / f"docker/registry/v2/blobs/sha256/{root[:2]}/{root}/data"
    assert json.loads(manifest.read_text())["layers"][-1]["mediaType"].endswith(kind)


def test_a_digest_names_an_image_or_its_index(new_hub, registry, layout):
    image = layout.saying("exact")
    index = layout.index(image)
    name = registry.push(layout, "exact")
    for entry in image, index:
        hub = new_hub(settings(registry.address) + agent(f"{name}:ignored@{entry['digest']}"))
        assert said(hub) == "exact"
        assert hub.log(kind="sandbox")[0]["root"] == image["digest"]
    assert "check the name and the tag" in hub.cli("image", "pull", f"{name}:missing", status=2).stderr


def test_a_tag_stays_pinned_until_it_is_pulled(new_hub, registry, layout, tmp_path):
    first = layout.saying("first")["digest"]
    registry.push(layout, "moving")
    with Registry(tmp_path, registry.storage) as own:
        hub = new_hub(settings(own.address) + agent(f"{own.address}/moving")).start()
        alice = hub.admit("a")
        second = layout.saying("second")["digest"]
        registry.push(layout, "moving")
        hub.cli("reload")
        assert output(alice.send("a")) == "first"
        [pulled] = json.loads(hub.cli("image", "pull", "--json").stdout)
        assert (pulled["previous"], pulled["digest"]) == (first, second)
        hub.cli("reload")
        assert output(alice.send("a")) == "second"
    hub.stop()
    assert "registry_unavailable" in hub.cli("image", "pull", status=1).stderr
    hub.cli("image", "prune")
    assert len(list(hub.folder.glob(".lazaret/images/*/blobs/*"))) == 2
    hub.start()
    assert output(alice.send("a")) == "second"


def test_a_password_over_tls(new_hub, registry, layout, tmp_path):
    layout.saying("private")
    registry.push(layout, "private")
    tls = certificates(tmp_path)
    with Registry(tmp_path, registry.storage, tls, htpasswd=htpasswd(tmp_path)) as closed:
        name, trust = f"{closed.address}/private", f'ca_files = ["{tls.ca}"]\n'
        assert "ca_files" in refused(new_hub(settings(closed.address, "")), name, status=2)
        assert "add `username` and `secret`" in refused(new_hub(trust + settings(closed.address, "")), name)
        hub = new_hub(trust + settings(closed.address, LOGIN))
        assert "lazaret secret set registry" in refused(hub, name, status=2)
        hub.cli("secret", "set", "registry", stdin="wrong")
        assert "registry_denied" in refused(hub, name)
        hub.start().cli("secret", "set", "registry", stdin=PASSWORD)
        hub.cli("image", "pull", name)
        hub.cli("image", "prune")
        hub.configure(hub.config + agent(name))
        assert said(hub) == "private"


def test_tokens_for_anyone_and_for_a_user(new_hub, registry, layout, tmp_path):
    layout.saying("token")
    registry.push(layout, "public/app")
    registry.push(layout, "team/app")
    with (
        TokenService(certificates(tmp_path)) as tokens,
        Registry(tmp_path, registry.storage, token=tokens.auth) as closed,
    ):
        public, private = f"{closed.address}/public/app", f"{closed.address}/team/app"
        # The registry names the service, so `allow_private` alone does not open it.
        hub = new_hub(settings(closed.address, also=(tokens.address,)))
        assert "allow_private_untrusted" in refused(hub, public, status=2)
        untrusted = f'allow_private_untrusted = ["{tokens.address}"]\n'
        hub.configure(untrusted + settings(closed.address, PLAIN + LOGIN))
        hub.cli("secret", "set", "registry", stdin=PASSWORD)
        assert f'`token_service = "{tokens.url}"`' in refused(hub, private, status=2)
        assert not tokens.seen

        hub.configure(untrusted + settings(closed.address) + agent(public))
        assert "registry_denied" in refused(hub, private)
        assert said(hub) == "token"
        assert [request.headers["authorization"] for request in tokens.seen] == [None, None]

        table = f'{PLAIN}{LOGIN}token_service = "{tokens.url}"'
        hub = new_hub(settings(closed.address, table, (tokens.address,)) + agent(private))
        hub.cli("secret", "set", "registry", stdin=PASSWORD)
        assert said(hub) == "token"


def test_plain_http_and_private_addresses_must_be_written(new_hub, mirror, registry):
    name = f"{mirror.address}/app"
    assert "to allow_private" in refused(new_hub(f'[registries."{mirror.address}"]\n{PLAIN}'), name, status=2)
    assert not mirror.seen
    hub = new_hub(settings(registry.address, ""))
    assert "plain_http = true" in refused(hub, f"{registry.address}/app", status=2)


def test_a_redirect_gets_no_credentials_and_cannot_ask_for_them(new_hub, mirror):
    with Mirror(mirror.layout) as store:

        def guard(request):
            request.reply_headers["www-authenticate"] = 'Basic realm="x"'
            if request.headers["authorization"] != BASIC:
                return 401, {}
            return (302, store.url + request.path) if "/blobs/" in request.path else None

        def lure(request):
            request.reply_headers["www-authenticate"] = f'Bearer realm="{mirror.url}/lured"'
            return 401, {}

        mirror.meddle, store.meddle = guard, lure
        hub = new_hub(
            settings(mirror.address, PLAIN + LOGIN, (store.address,)) + agent(f"{mirror.address}/a")
        )
        hub.cli("secret", "set", "registry", stdin=PASSWORD)
        assert "allow_private_untrusted" in refused(hub, status=2) and not store.seen
        hub.configure(f'allow_private_untrusted = ["{store.address}"]\n{hub.config}')
        assert "registry_denied" in refused(hub)
        assert not any("lured" in request.path for request in mirror.seen)
        store.meddle = lambda _: None
        assert said(hub) == "mirrored"
        assert {request.headers["authorization"] for request in store.seen} == {None}


def test_redirects_neither_drop_tls_nor_go_on_for_ever(new_hub, mirror, tmp_path):
    tls = certificates(tmp_path)
    with Mirror(mirror.layout, tls) as secure:
        start = f'ca_files = ["{tls.ca}"]\nallow_private_untrusted = ["{mirror.address}"]\n'
        hub = new_hub(start + settings(secure.address, "") + agent(f"{secure.address}/a"))
        secure.meddle = lambda request: (302, mirror.url + request.path)
        assert "not https://" in refused(hub, status=2) and not mirror.seen
        secure.meddle = lambda request: (302, request.path)
        assert "redirects more than 5 times" in refused(hub)


def test_a_token_that_expires_is_replaced(new_hub, mirror):
    issued = []

    def once(request):
        if request.path.startswith("/token"):
            issued.append(os.urandom(8).hex())
            return 200, {"access_token": issued[-1]}
        # The first one lasts only for the manifest.
        valid = issued if "/manifests/" in request.path else issued[1:]
        request.reply_headers["www-authenticate"] = f'Bearer realm="{mirror.url}/token"'
        return None if request.headers["authorization"] in [f"Bearer {t}" for t in valid] else (401, {})

    mirror.meddle = once
    assert said(new_hub(settings(mirror.address) + agent(f"{mirror.address}/a"))) == "mirrored"
    assert len(issued) == 2


@pytest.mark.parametrize("part", ["index", "manifest", "config", "layer", "longer layer"])
def test_nothing_but_the_promised_content_is_taken(new_hub, mirror, part):
    manifest, last = mirror.layout.top, layers(mirror)[-1]
    index = mirror.layout.index(manifest)
    digests = {"index": index, "manifest": manifest, "config": mirror.layout.read(manifest)["config"]}
    path = mirror.layout.path(digests[part]["digest"] if part in digests else last)
    # The byte in a gzip header that names a system changes nothing but the digest.
    content = path.read_bytes()
    path.write_bytes(content[:9] + b"\x07" + content[10:] if part == "layer" else content + b" ")
    hub = new_hub(settings(mirror.address))
    assert "image_mismatch" in refused(hub, f"{mirror.address}/a@{index['digest']}")
    assert all(
        digest(blob.read_bytes())[7:] == blob.name for blob in hub.folder.glob(".lazaret/images/*/blobs/*")
    )


def test_too_large_an_image_is_not_downloaded(new_hub, mirror):
    for bound in ['size = "100kB"', 'keep_free = "2900GiB"']:
        hub = new_hub(f"images.{bound}\n{settings(mirror.address)}")
        assert "image_too_large" in refused(hub, f"{mirror.address}/a")
    assert not any(name in request.path for request in mirror.seen for name in layers(mirror))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_goes_on(new_hub, mirror, ranges):
    def break_once(request):
        if layers(mirror)[0] not in request.path:
            return None
        if not request.headers["range"]:
            request.reply_headers["claimed-length"] = str(len(mirror.content(request)))
            return 200, mirror.content(request)[:1000]
        assert request.headers["range"] == "bytes=1000-"
        return (206, mirror.content(request)[1000:]) if ranges else None

    mirror.meddle = break_once
    assert said(new_hub(settings(mirror.address) + agent(f"{mirror.address}/a"))) == "mirrored"
    assert sum(layers(mirror)[0] in request.path for request in mirror.seen) == 2


def test_a_layer_is_fetched_once_unless_it_is_damaged(new_hub, mirror):
    def fetched():
        return sum(layers(mirror)[0] in request.path for request in mirror.seen)

    name = f"{mirror.address}/a"
    hub = new_hub(settings(mirror.address) + "".join(agent(name, name=one) for one in "abc")).start()
    mirror.layout.saying("second")
    hub.cli("image", "pull")
    assert fetched() == 1
    next(hub.folder.glob(f".lazaret/images/*/blobs/{layers(mirror)[0][7:]}")).write_bytes(b"damaged")
    mirror.layout.saying("third")
    hub.cli("image", "pull")
    assert (fetched(), said(hub)) == (2, "third")


def test_a_pull_that_is_killed_leaves_no_image_and_is_swept_up(new_hub, mirror):
    def stall(request):
        if layers(mirror)[-1] in request.path:
            mirror.open.wait(120)

    mirror.meddle = stall
    hub = new_hub(settings(mirror.address) + agent(f"{mirror.address}/a"))
    with hub.spawn("image", "pull", f"{mirror.address}/other") as pulling:
        eventually(lambda: any(layers(mirror)[-1] in request.path for request in mirror.seen))
        pulling.kill()
    mirror.open.set()
    assert list(hub.folder.glob(".lazaret/images/*/scratch/*"))
    assert hub.cli("image", "list", "--json").stdout.strip() == "[]"
    assert said(hub) == "mirrored"
    assert not list(hub.folder.glob(".lazaret/images/*/scratch/*"))


def test_progress_shows_on_a_terminal_only(new_hub, mirror):
    config = settings(mirror.address) + agent(f"{mirror.address}/a")
    assert new_hub(config).cli("image", "pull").stderr == ""
    (screen, terminal), shown = pty.openpty(), b""
    termios.tcsetwinsize(terminal, (24, 120))
    command, environment = [BINARY, "image", "pull", "--json"], {**os.environ, "TERM": "xterm"}
    options = {"cwd": new_hub(config).folder, "env": environment, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, stderr=terminal, **options) as pulling:
        os.close(terminal)
        with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as reader:
            while chunk := reader.read(4096):
                shown += chunk
        assert json.load(pulling.stdout)[0]["digest"] == mirror.layout.top["digest"]
    assert b"downloading [" in shown
