# What .ci/windows and .ci/arm share. They need Debian on x86-64, and micromamba on the path.

PYTHON_VERSION=$(python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')
TEST_PACKAGES=(pytest pytest-xdist hypothesis)

# one_at_a_time COMMAND...: the two scripts may run at once, but a package manager may not.
one_at_a_time() { flock .ci/emulation.sh "$@"; }

# install_debian PACKAGE...
install_debian() {
    if [ "$(dpkg -s "$@" 2>/dev/null | grep -c '^Status: install ok installed')" != $# ]; then
        local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o Acquire::Retries=3)
        [ "$(id -u)" = 0 ] || apt=(sudo "${apt[@]}")
        one_at_a_time "${apt[@]}" update
        one_at_a_time "${apt[@]}" -o DPkg::Lock::Timeout=600 install -y --no-install-recommends \
            "$@" >/dev/null
    fi
}

# install_python CONDA_PLATFORM FOLDER: the guest's Python in FOLDER/guest, and uv in FOLDER/host.
install_python() {
    if [ ! -e "$2/ready" ]; then
        rm -rf "$2"
        python3 -m venv "$2/host"
        "$2/host/bin/pip" install --quiet uv
        micromamba create --quiet --yes --root-prefix "$2/conda" --prefix "$2/guest" \
            --platform "$1" --override-channels --channel conda-forge "python=$PYTHON_VERSION"
        touch "$2/ready"
    fi
}

# install_packages FOLDER ARGUMENT...: pip would judge dependencies' markers by the host, not the guest.
install_packages() {
    "$1/host/bin/uv" pip install --quiet --python "$1/host/bin/python" --link-mode copy \
        --reinstall-package normkit "${@:2}"
}
