# Sourced by the scripts here: the repository's root, a scratch folder outside it, and a fresh environment.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# CPU time says what a step costs even on a machine that is busy with other work.
step() {
  local stat
  read -ra stat </proc/$$/stat
  printf '\n== %s (at %d s, and %d s of CPU)\n' "$1" "$SECONDS" $(((stat[15] + stat[16]) / $(getconf CLK_TCK)))
}

# need PACKAGE...: installs these Debian packages if any is missing.
need() {
  [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>&1 | sort -u) == installed ]] && return
  local as_root=$([[ $EUID == 0 ]] || echo sudo)
  $as_root apt-get update -qq
  $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
}

# Where AMD's wheels put it, so the build must find it through pip's isolation.
install_rocm() {
  need clang-22 lld-22 llvm-22 clang-tools-22 libclang-rt-22-dev
  .ci/rocm "$rocm"
}

# From another folder, so that the source tree cannot stand in for the installed package.
try_the_command_line() (
  cd "$scratch"
  strata doctor
  strata run "$root/tests/data/flash-next-mini/flash-next-mini-Q8_0.gguf" "Hello" --max-tokens 16
)

unset PYTHONPATH
python3 -m venv "$scratch/venv"
source "$scratch/venv/bin/activate"
export PIP_DISABLE_PIP_VERSION_CHECK=1
packages=$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
rocm=$packages/_rocm_sdk_core
