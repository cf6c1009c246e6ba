# shellcheck shell=bash
# Installs what the tests and benchmarks need, once, outside the checkout where it can.
# Source it from the root of the checkout.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/lazaret
# shellcheck disable=SC2034 # For those that source this.
target=${CARGO_TARGET_DIR:-$PWD/target}
# shellcheck source=interop-tests/builds.sh
source interop-tests/builds.sh
mkdir -p "$cache"
export PYTHONDONTWRITEBYTECODE=1 RUFF_CACHE_DIR=$cache/ruff MYPY_CACHE_DIR=$cache/mypy

# system_packages PROGRAM:PACKAGE... installs each package whose program is not under /usr, which
# is all that a sandbox sees of the host. It fails rather than remove anything to make room.
system_packages() {
    local missing=() pair sudo=()
    for pair in "$@"; do
        PATH=/usr/local/bin:/usr/bin:/usr/sbin command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
    done
    /usr/bin/python3 -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
    ((${#missing[@]})) || return 0
    command -v apt-get >/dev/null || { echo "Install these first: ${missing[*]}" >&2; return 1; }
    ((EUID == 0)) || sudo=(sudo)
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        --no-remove --no-upgrade "${missing[@]}"
}

# Hypervisors, servers and tools go in the cache. Installed, they would bring services and device
# rules with them, and could displace the machine's own QEMU.
test_programs() {
    interop-tests/unpack programs apache2-utils bubblewrap busybox-static cpio docker-registry kmod runsc shellcheck \
        skopeo squashfs-tools swtpm swtpm-libs tpm2-tools qemu-system-{x86,common,data} seabios ipxe-qemu
    PATH=$cache/programs/bin:$PATH
}

# Confidential VMs need a newer QEMU and firmware than Debian's stable release has.
confidential_programs() {
    interop-tests/unpack --suite unstable confidential qemu-system-x86 qemu-system-common qemu-system-data seabios \
        ipxe-qemu ovmf-amdsev ovmf-inteltdx
    python_environment measure interop-tests/requirements-measure.txt
}

# Go and its own verifier of transparency logs, which needs no network.
go_programs() {
    local go
    go=$(APT_CONFIG=$cache/apt/own/apt.conf apt-cache depends golang-go | sed -n 's/.*Depends: golang-\([0-9.]*\)-go$/\1/p')
    interop-tests/unpack go "golang-$go"-{go,src} golang-golang-x-{mod,crypto}-dev
    export GOROOT=$cache/go/lib/go-$go GOPATH=$cache/go/share/gocode GOCACHE=$cache/go-build GO111MODULE=off CGO_ENABLED=0
    PATH=$GOROOT/bin:$PATH
}

# python_environment NAME REQUIREMENTS makes $cache/NAME, again whenever the list has changed.
python_environment() {
    cmp -s "$2" "$cache/$1/requirements.txt" && return
    /usr/bin/python3 -m venv --clear "$cache/$1"
    "$cache/$1/bin/pip" install --quiet --requirement "$2"
    cp "$2" "$cache/$1/requirements.txt"
}

# conda_environment NAME PACKAGE makes $cache/NAME from conda-forge, for what Debian lacks. Without
# micromamba, the tests that need it are skipped loudly.
conda_environment() {
    [[ $(cat "$cache/$1/.stamp" 2>/dev/null) != "$2" ]] && command -v micromamba >/dev/null || return 0
    rm -rf "${cache:?}/$1"
    micromamba create --quiet --yes --prefix "$cache/$1" --channel conda-forge "$2"
    echo "$2" >"$cache/$1/.stamp"
}

node_packages() {
    cmp -s interop-tests/package-lock.json interop-tests/node_modules/.installed && return
    npm ci --prefix interop-tests --no-audit --no-fund --ignore-scripts --loglevel=error
    cp interop-tests/package-lock.json interop-tests/node_modules/.installed
}

system_packages cc:build-essential curl:curl
test_programs
python_environment venv interop-tests/requirements.txt
PATH=$cache/venv/bin:$PATH
