# The GPU backend: one source, built for CUDA if nvcc is found and for HIP if ROCm is.
set(STRATA_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF or AUTO")
set(STRATA_ROCM "" CACHE PATH "The ROCm to build the HIP backend against")
set(STRATA_SIMT "" CACHE STRING "AMD families (9, 10, 11, 12) to build for the tests' SIMT shim")

file(GLOB gpu_sources CONFIGURE_DEPENDS gpu/*.cu)

# Each build compiles the sources through names of its own, since a source's language holds for all targets.
function(strata_gpu_build name extension)
  foreach(source ${gpu_sources})
    cmake_path(GET source STEM stem)
    list(APPEND sources ${PROJECT_BINARY_DIR}/${name}/${stem}.${extension})
    file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/${name}/${stem}.${extension}
         CONTENT "#define STRATA_GPU\n#include \"${source}\"\n")
  endforeach()
  strata_library(strata-${name} ${sources} ${ARGN})
endfunction()

if(STRATA_CUDA STREQUAL AUTO)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(STRATA_CUDA AND (CMAKE_CUDA_COMPILER OR NOT STRATA_CUDA STREQUAL AUTO))
  set(CMAKE_CUDA_ARCHITECTURES 90a-real CACHE STRING "")
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  strata_gpu_build(cuda cu)
  set(flags --expt-relaxed-constexpr --fmad=false -Xcompiler=-fno-strict-aliasing)
  target_compile_options(strata-cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
endif()

foreach(family ${STRATA_SIMT})
  set(shim ${PROJECT_SOURCE_DIR}/../tests/native/simt)
  strata_gpu_build(simt${family} cpp ${shim}/simt.cpp ${shim}/runtime.cpp)
  target_include_directories(strata-simt${family} PRIVATE ${shim})
  target_compile_definitions(strata-simt${family} PRIVATE STRATA_SIMT=${family})
  target_compile_options(strata-simt${family} PRIVATE -O1 -mavx2 -mfma -mf16c)
endforeach()
