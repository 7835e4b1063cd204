# What check-wheel and check-windows share: their tools, and cibuildwheel's settings. They source this file.
root=$PWD cache=${XDG_CACHE_HOME:-$HOME/.cache}/ipex-lowbit work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

apt_install() {
  dpkg -s "$@" >/dev/null 2>&1 || { apt-get update -qq && apt-get install -y -qq --no-install-recommends "$@"; } >/dev/null
}

quietly() { "$@" >"$work/log" 2>&1 || { cat "$work/log" && return 1; }; }

conda_prefix() { # the folder, then what to install there unless that has been done
  [[ -f $1/request && $(<"$1/request") == "${*:2}" ]] && return
  rm -rf "$1"
  quietly micromamba create --yes --prefix "$1" --override-channels --channel conda-forge "${@:2}"
  echo "${*:2}" >"$1/request"
}

setting() { # cibuildwheel's name of a system, and an option. A list or a table is printed one item to a line.
  python - "$@" <<'PYTHON'
import sys, tomllib

with open("pyproject.toml", "rb") as file:
    options = tomllib.load(file)["tool"]["cibuildwheel"]
value = (options | options[sys.argv[1]]).get(sys.argv[2], [])
if isinstance(value, dict):
    value = [f"{key}={each}" for key, each in value.items()]
for line in [value] if isinstance(value, str) else value:
    print(line)
PYTHON
}

build_wheel() { # the system, then variables that choose the compiler. The wheel comes from the sdist, into $work/built.
  local environment options
  mapfile -t environment < <(setting "$1" environment)
  mapfile -t options < <(setting "$1" config-settings)
  quietly python -m build --sdist --outdir "$work/sdist" .
  tar --extract --file "$work"/sdist/*.tar.gz --directory "$work/sdist" --strip-components 1
  quietly env "${environment[@]}" CCACHE_NOHASHDIR=1 "${@:2}" \
    python -m build --wheel "${options[@]/#/--config-setting=}" --outdir "$work/built" "$work/sdist"
}

copy_test_sources() { # the system, and the folder in which its test command will run
  mkdir -p "$2"
  setting "$1" test-sources | xargs cp --parents --target-directory "$2"
}

apt_install ccache
conda_prefix "$cache/tools" python=3.12 pip
export PATH=$cache/tools/bin:$PATH
unset PYTHONPATH PYTHONDONTWRITEBYTECODE PYTHONIOENCODING PYTHONUTF8 # The checks run with a user's settings.
quietly python -m pip install auditwheel==6.8.2 build cibuildwheel==4.4.0 huggingface_hub patchelf uv validate-pyproject
