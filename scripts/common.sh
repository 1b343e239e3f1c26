# What the other scripts share. They source it, from the root of the project.
set -euo pipefail

tools=$PWD/.tools
fail() { echo "error: $1" >&2 && exit 1; }
has() { command -v "$1" >/dev/null; }
step() { printf '\n== %s (at %d s)\n' "$*" $SECONDS && "$@"; }

# Any Python serves for the build, so that need not wait for .venv. A change of it would rebuild the bindings.
export PYO3_PYTHON=${PYO3_PYTHON:-$(command -v "${PYTHON:-python3}")}

# start NAME COMMAND...: runs it in the background. When it ends, it prints its output and its processor time.
started=() started_names=()
start() {
    (
        name=$1 log=$(mktemp) TIMEFORMAT='took %0R s, with %0U + %0S s of processor time'
        started=() started_names=()
        shift
        set +e
        { time (set -e && "$@"); } >"$log" 2>&1
        status=$?
        printf '\n== %s (at %d s)\n%s\n' "$name" $SECONDS "$(cat "$log")"
        rm "$log"
        exit $status
    ) &
    started+=($!) started_names+=("$1")
}

# Waits for all that was started, and fails with the names of those that did.
finish() {
    local index status=0
    for index in "${!started[@]}"; do
        wait "${started[$index]}" || { status=1 && echo "FAILED: ${started_names[$index]}"; }
    done
    started=() started_names=()
    return $status
}

# One build serves every test: choosing other packages would compile their dependencies again.
build() { cargo build --locked --workspace --lib --bins --tests --examples; }

# conda NAME PACKAGE...: installs conda-forge's packages into .tools/NAME, unless an earlier run finished that.
conda() {
    local prefix=$tools/$1
    shift
    [ "$(cat "$prefix/.installed" 2>/dev/null)" != "$*" ] || return 0
    has micromamba || fail "micromamba is not on the PATH; it is needed to install $*"
    echo "installing $* into $prefix"
    rm -rf "$prefix"
    # Each has a package cache of its own, so that two can be installed at once. Python compiles what it imports.
    CONDA_PKGS_DIRS=$prefix.packages micromamba create --quiet --yes --no-pyc --root-prefix "$prefix.packages" \
        --prefix "$prefix" --override-channels --channel conda-forge "$@" || return
    echo "$*" >"$prefix/.installed"
}

# The oldest that onchip supports, with the libraries that conda-forge has for other processors.
oldest_rust() {
    conda rust --no-deps {rust,rust-src}=1.94.0 \
        rust-std-{x86_64-unknown-linux-gnu,aarch64-unknown-linux-gnu,aarch64-apple-darwin}=1.94.0
}

# cross_cargo TARGET COMMAND ARGUMENT...: runs cargo for another target. If this Rust has no library for it,
# the oldest serves, and builds the library from source if it has none either.
cross_cargo() (
    target=$1 command=$2 library=()
    shift 2
    has_library() { [ -d "$(rustc --print sysroot)/lib/rustlib/$target" ]; }
    if ! has_library; then
        has micromamba || fail "Rust has no $target library; run: rustup target add $target"
        oldest_rust
        PATH=$tools/rust/bin:$PATH
    fi
    if ! has_library; then
        export RUSTC_BOOTSTRAP=1
        [[ $target = *-none-* ]] && library=(-Zbuild-std=core) || library=(-Zbuild-std=std)
    fi
    # A folder of its own, since another compiler's build scripts would otherwise displace the host's.
    cargo "$command" --locked --target "$target" --target-dir "$tools/cross" "${library[@]}" "$@"
)
