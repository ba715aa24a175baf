# Sourced after common.sh, by the scripts that build for Windows.
mingw=$scratch/mingw
cross=(CMAKE_TOOLCHAIN_FILE="$root/libstrata/base/windows/cross.cmake" STRATA_MINGW="$mingw")

# build_windows_wheel [--cuda TARGETS] [--hip TARGETS] [PIP OPTION...]: sets `wheel` to its path.
build_windows_wheel() {
  local cuda=ALL hip=ALL
  while [[ ${1:-} =~ ^--(cuda|hip)$ ]]; do
    printf -v "${1#--}" %s "$2"
    shift 2
  done

  step "Install the tools"
  install_rocm
  # Without Microsoft's compiler, these headers would take a `long` to have 64 bits.
  sed -i 's/_MSC_VER/_WIN32/' "$rocm/include/hip/amd_detail/amd_warp_functions.h"
  .ci/mingw "$mingw"
  pip install -q wheel
  local version=13.0
  [[ $cuda == OFF ]] || version=$("${CUDACXX:-nvcc}" --version | grep -oP 'release \K[\d.]+')
  pip install -q --no-deps --only-binary :all: --platform win_amd64 --target "$scratch/cudart" "nvidia-cuda-runtime==$version.*"

  step "Build the wheel for Windows"
  local settings=("${cross[@]}" STRATA_WERROR=ON STRATA_CUDA="$cuda" STRATA_HIP="$hip"
    STRATA_CUDA_RUNTIME="$(find "$scratch/cudart" -name 'cudart64_*.dll')")
  pip wheel -q --no-deps --wheel-dir "$scratch/built" "${settings[@]/#/-Ccmake.define.}" "$@" .

  step "Add the licences of what it holds, and audit it"
  wheel unpack -d "$scratch/unpacked" "$scratch"/built/*.whl >/dev/null
  local folder=$(echo "$scratch"/unpacked/*)
  local licences=$(echo "$folder"/*.dist-info)/licenses
  cp "$mingw"/licences/* "$licences"
  [[ $cuda == OFF ]] || cp "$scratch"/cudart/*.dist-info/licenses/License.txt "$licences/NVIDIA-CUDA.txt"
  if llvm-objdump-22 -p "$folder"/_strata_native/*.dll | grep 'DLL Name:' |
    grep -viE ': (kernel32|api-ms-win-.*|cudart64_[0-9]+)\.dll$'; then
    echo "The wheel links to these, which are no part of Windows." >&2
    exit 1
  fi
  sed -i 's/^Tag: .*/Tag: py3-none-win_amd64/' "$folder"/*.dist-info/WHEEL
  wheel pack -d "$scratch" "$folder" >/dev/null
  wheel=$(echo "$scratch"/*-win_amd64.whl)
  du -b "$wheel"
}
