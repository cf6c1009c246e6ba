"""Agents in images from this machine, their settings, and the cache."""

import gzip
import json
import os
import shutil
import subprocess
import tarfile

import pytest

from harness.hub import BINARY, eventually
from harness.images import BUSYBOX, Layout, agent, digest, layer, python_image
from harness.partner import output
from harness.puppet import sandboxed


@pytest.fixture
def layout(tmp_path, needs):
    needs(BUSYBOX.exists() and shutil.which("skopeo"), "Debian's busybox-static and skopeo")
    return Layout(tmp_path / "layout")


def images(hub):
    return {image["digest"]: image for image in json.loads(hub.cli("image", "list", "--json").stdout)}


def test_the_image_is_the_root_and_its_digest_is_logged(new_hub, layout):
    image = layout.image(layer({"a/old": "", "b": "", "c": ""}), layer({"a/.wh..wh..opq": "", ".wh.b": ""}))
    hub = new_hub(agent(layout.folder, 'command = ["sh"]'))
    script = "ls /a/old /b /c /usr/bin/python3 2>/dev/null; echo x >/c || echo read-only"
    assert hub.cli("run", "a", script).stdout.split() == ["/c", "read-only"]
    assert [entry["root"] for entry in hub.log(kind="sandbox")] == [image["digest"]]


@pytest.mark.parametrize(
    "written, printed",
    [
        ("", "entry cmd"),
        ('args = ["own"]', "entry own"),
        ("args = []", "entry"),
        ('command = ["echo", "all"]', "all"),
    ],
)
def test_args_replace_cmd_and_command_replaces_the_entrypoint_too(new_hub, layout, written, printed):
    layout.image(Entrypoint=["echo", "entry"], Cmd=["cmd"])
    assert new_hub(agent(layout.folder, written)).cli("run", "a", "x").stdout.strip() == printed


def test_an_images_variables_yield_to_the_agents_and_the_sandboxs(new_hub, layout):
    def variables(hub):
        return dict(line.split("=", 1) for line in hub.cli("run", "a", "x").stdout.splitlines())

    layout.image(Cmd=["env"])
    written = 'env.BOTH = "agent"\nsecrets.TOKEN = { secret = "s", hosts = ["localhost"] }'
    hub = new_hub(agent(layout.folder, written))
    own = {name: value for name, value in variables(hub).items() if "127.0.0.1" in value or "/etc/" in value}
    assert {"https_proxy", "SSL_CERT_FILE"} < own.keys()
    names = [*own, "no_proxy", "ALL_PROXY", "BOTH", "TOKEN", "ONLY"]
    layout.image(Cmd=["sh", "-c", "env"], Env=[f"{name}=image" for name in names], WorkingDir="/not/there")
    found = variables(hub)
    assert own.items() < found.items()
    assert [name for name, value in found.items() if value == "image"] == ["ONLY"]
    assert (found["BOTH"], found["PWD"]) == ("agent", "/not/there")


def test_an_images_own_agent_folder_is_shown_unless_there_are_files(new_hub, layout):
    layout.image(layer({"agent/own": ""}), Cmd=["ls", "/agent"])
    hub = new_hub(agent(layout.folder) + agent(layout.folder, 'files = "code"', name="b"))
    hub.write("code/given", "")
    assert [hub.cli("run", name, "x").stdout.split() for name in "ab"] == [["own"], ["given"]]


def test_a_working_folder_under_tmp_is_made_and_can_be_written(new_hub, layout):
    layout.image(Cmd=["sh", "-c", "echo written >file; pwd; cat file"], WorkingDir="/tmp/deep/work")
    said = new_hub(agent(layout.folder)).cli("run", "a", "x").stdout
    assert said.split() == ["/tmp/deep/work", "written"]


def test_a_server_gets_the_sandboxs_port_and_not_the_images(new_hub, tmp_path):
    layout = Layout(shutil.copytree(python_image(), tmp_path / "python", copy_function=shutil.copyfile))
    manifest = layout.read(json.loads((layout.folder / "index.json").read_text())["manifests"][0])
    config = layout.read(manifest["config"])
    config["config"]["Env"].append("PORT=8080")
    config = layout.blob("config.v1+json", json.dumps(config).encode())
    layout.document("manifest.v1+json", config=config, layers=manifest["layers"])
    hub = new_hub(sandboxed("a", f'image = "{layout.folder}"'))
    assert "hello" in hub.cli("run", "a", "hello").stdout


@pytest.mark.parametrize("form", ["oci-archive", "docker-archive", "docker-archive, gzipped", "docker 25"])
def test_archives(new_hub, layout, form):
    image = layout.saying("archived")
    hub, config = new_hub(agent("./saved")), layout.read(image)["config"]["digest"]
    saved = hub.folder / "saved"
    if form == "docker 25":
        # Both forms at once, as Docker has written since that version.
        blobs = [f"blobs/sha256/{blob['digest'][7:]}" for blob in layout.read(image)["layers"]]
        listed = [{"Config": f"blobs/sha256/{config[7:]}", "RepoTags": None, "Layers": blobs}]
        (layout.folder / "manifest.json").write_text(json.dumps(listed))
        with tarfile.open(saved, "w") as tar:
            tar.add(layout.folder, ".")
    else:
        layout.copy(f"{form.split(',')[0]}:{saved}")
    if "gzipped" in form:
        saved.write_bytes(gzip.compress(saved.read_bytes(), 1))
    assert hub.cli("run", "a", "x").stdout.strip() == "archived"
    if "docker-archive" in form:
        with tarfile.open(saved) as tar:
            config = tar.extractfile(json.load(tar.extractfile("manifest.json"))[0]["Config"]).read()
        assert list(images(hub)) == [digest(config)]
    else:
        assert list(images(hub)) == [image["digest"]]


def test_a_loaded_archive_stands_in_for_its_registry(new_hub, layout):
    # A loopback address that `allow_private` does not open, so a pull would be refused undialled.
    name = "127.0.0.1:9/team/app"
    hub = new_hub(agent(f"{name}:1") + agent(f"{name}:2", name="b"))
    assert "allow_private" in hub.cli("run", "a", "x", status=2).stderr
    layout.saying("one")
    layout.copy(f"docker-archive:{hub.folder}/saved.tar:{name}:1")
    assert f"{name}:1" in hub.cli("image", "load", "saved.tar").stdout
    second = layout.saying("two")["digest"]
    hub.cli("image", "load", f"{layout.folder}#latest", "--as", f"{name}:2")
    assert [hub.cli("run", one, "x").stdout.strip() for one in "ab"] == ["one", "two"]
    forged = hub.cli("image", "load", "saved.tar", "--as", f"{name}@{second}", status=2)
    assert "cannot be given" in forged.stderr


def test_a_reload_takes_up_a_changed_image_and_prune_spares_what_is_in_use(new_hub, layout):
    old = layout.saying("old")["digest"]
    hub = new_hub(agent(layout.folder, "pool = 1")).start()
    # Until then, some of its processes are only passing.
    eventually(lambda: 'pool_ready{agent="a"} 1' in hub.cli("metrics").stdout)
    alice, sandboxes = hub.admit("a"), hub.descendants()
    hub.cli("reload")
    assert sandboxes <= hub.descendants()

    new = layout.saying("new")["digest"]
    hub.cli("image", "load", layout.folder)
    pruned = json.loads(hub.cli("image", "prune", "--json").stdout)
    assert (pruned["removed"], pruned["in_use"]) == ([], [old])
    assert output(alice.send("a")) == "old"
    hub.cli("reload")
    assert output(alice.send("a")) == "new"
    hub.kill()
    assert f"removed {old}" in hub.cli("image", "prune").stdout
    assert [(image["digest"], image["in_use"]) for image in images(hub).values()] == [(new, False)]


def test_an_ordinary_user_can_load_and_prune_whatever_the_modes_and_the_umask(layout, tmp_path):
    closed = tarfile.TarInfo("closed")
    closed.type, closed.mode = tarfile.DIRTYPE, 0
    layout.image(closed.tobuf() + layer({"closed/file": "inside"}))
    shutil.copy(BINARY, tmp_path)
    (tmp_path / "lazaret.toml").write_text("")
    # Root without its capabilities is held to the modes of its own files, as anyone is.
    plain = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []

    def image(*args):
        subprocess.run([*plain, "./lazaret", "image", *args], cwd=tmp_path, umask=0o077, check=True)

    image("load", "layout")
    [file] = tmp_path.glob(".lazaret/images/*/roots/*/tree/closed/file")
    assert [path.stat().st_mode & 0o777 for path in (file, *file.parents[:2])] == [0o755] * 3
    image("prune")
    assert not file.exists()


@pytest.mark.parametrize(
    "config, hint",
    [
        (agent("Not/AName"), "cannot name an image"),
        (agent("./missing"), "No such file"),
        (agent("./layout"), "add a `command`"),
        (agent("./layout", 'command = ["python3"]'), "python3"),
        (agent("./layout", "command = []"), "name a program"),
        (agent("./layout", 'command = ["sh"]\nargs = ["x"]'), "put them in `command`"),
        (agent("./layout", 'mounts = ["/opt"]'), "sees nothing of the host"),
        (agent("./layout", 'url = "http://127.0.0.1:9/"'), "`image` does not apply"),
        (agent("./layout", 'setup = "pip install x"'), "or a table with `command`"),
        (agent("./layout", 'setup.comand = ["x"]'), "the nearest is `command`"),
        (agent("./layout", "setup = []"), "`setup` needs a command"),
        ('[agents.a]\ndescription = "x"\ncommand = ["sh"]\nsetup = ["sh"]', "add an `image`"),
        ("[microvm]\nemulation = true", 'only with `hypervisor = "qemu"`'),
        ('[microvm]\nhypervisor = "qemu"\njailer = "x"', 'only with `hypervisor = "firecracker"`'),
        ('[microvm]\nhypervisor = "quemu"', "the nearest is `qemu`"),
        ('[gvisor]\nrunc = "x"', "the nearest is `runsc`"),
        ('[registries."https://localhost"]', "name it by the host"),
        ('[registries."LOCALHOST"]', '[registries."localhost"]'),
        ('[registries.localhost]\nusername = "ada"', "go together"),
        ('[registries.localhost]\ntoken_service = "https://localhost/token"', "write only"),
    ],
)
def test_mistakes_are_explained_with_their_line(new_hub, layout, config, hint):
    layout.image()
    hub = new_hub(config)
    (hub.folder / "layout").symlink_to(layout.folder)
    said = hub.cli("serve", status=2).stderr
    assert hint in said and "lazaret.toml, line" in said


def test_the_bounds_can_be_set(new_hub, layout):
    layout.saying("x")
    for bound in ['size = "1MB"', "entries = 3", 'keep_free = "2900GiB"']:
        said = new_hub(f"images.{bound}{agent(layout.folder)}").cli("run", "a", "x", status=1).stderr
        assert "image_too_large" in said and f"`images.{bound.split()[0]}`" in said


def test_a_microvms_disk_leaves_the_reserve_free(new_hub, layout):
    layout.saying("x")
    table = agent(layout.folder, 'tier = "microvm"')
    hub = new_hub(table)
    hub.cli("image", "load", layout.folder)
    hub.configure(f'images.keep_free = "2900GiB"{table}')
    said = hub.cli("run", "a", "x", status=1).stderr
    assert '/disk" needs' in said and "`images.keep_free`" in said


def test_the_kernel_goes_where_the_configuration_looks(new_hub):
    hub, package = new_hub(""), python_image().with_name("kernel.deb")
    made = json.loads(hub.cli("image", "kernel", package, "--json").stdout)
    assert made["folder"] == str(hub.folder / ".lazaret/kernel") and made["release"][0].isdigit()
    (hub.folder / "lazaret.toml").unlink()
    assert made["digest"] in hub.cli("image", "kernel", package, "--into", "other").stdout
    said = hub.cli("image", "kernel", hub.write("x.deb", "text"), "--into", "third", status=2).stderr
    assert "unusable_kernel" in said
