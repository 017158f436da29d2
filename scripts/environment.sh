# Sourced by the other scripts. Makes .venv if needed, installs align with $extras, and sets $root and $python.
# With $lowest_versions set, it makes .venv-lowest instead, where constraints-lowest.txt overrides constraints.txt.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)

venv_python() {
    if [ -e "$1/Scripts/python.exe" ]; then echo "$1/Scripts/python.exe"; else echo "$1/bin/python"; fi
}

make_venv() {
    [ -e "$(venv_python "$1")" ] && return
    for candidate in python3 python python3.14 python3.13 python3.12 python3.11 py; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            "$candidate" -m venv "$1" && return
            rm -rf "$1"
        fi
    done
    echo "align needs Python 3.11 or later, with its venv module." >&2
    exit 2
}

constraints() {  # the first line for a package wins
    (cd "$root/scripts" && awk -F== '!seen[$1]++' ${lowest_versions:+constraints-lowest.txt} constraints.txt)
}

venv=".venv${lowest_versions:+-lowest}"
make_venv "$root/$venv"
python=$(venv_python "$root/$venv")
wanted=$(constraints | cat "$root/pyproject.toml" - | cksum)
stamp="$root/$venv/installed${extras:-}"
if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing align into $venv. The first time takes a few minutes." >&2
    constraints >"$root/$venv/constraints.txt"
    (cd "$root" && "$python" -m pip install --quiet --constraint "$venv/constraints.txt" --editable ".${extras:-}") >&2
    echo "$wanted" | tee "$stamp" >"$root/$venv/installed"
fi
