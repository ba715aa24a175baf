# The GPU backend: one source, built for CUDA, for HIP, and for the tests' SIMT shim.
set(STRATA_CUDA AUTO CACHE STRING "The CUDA backend: AUTO, ON, ALL, OFF, or targets such as 86,90")
set(STRATA_HIP AUTO CACHE STRING "The HIP backend: AUTO, ON, ALL, OFF, or targets such as gfx1100,gfx942")
set(STRATA_ROCM "" CACHE PATH "The ROCm to build the HIP backend against")
set(STRATA_CUDA_RUNTIME "" CACHE FILEPATH "For Windows: NVIDIA's cudart64_*.dll, of the same version as nvcc")
set(STRATA_SIMT "" CACHE STRING "AMD families (9, 10, 11, 12) to build for the tests' SIMT shim")

foreach(option STRATA_CUDA STRATA_HIP)
  if(CMAKE_CROSSCOMPILING AND "${${option}}" STREQUAL AUTO)
    set(${option} OFF)
  endif()
endforeach()
file(MAKE_DIRECTORY ${generated})
execute_process(
  COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/find_gpus.py "folder=${generated}" "cuda=${STRATA_CUDA}"
          "nvcc=${CMAKE_CUDA_COMPILER}" "hip=${STRATA_HIP}" "rocm=${STRATA_ROCM}" COMMAND_ERROR_IS_FATAL ANY)
include(${generated}/gpus.cmake)
foreach(vendor cuda hip)
  message(STATUS "The ${vendor} backend: ${${vendor}_targets}${${vendor}_problem}")
endforeach()

file(GLOB gpu_sources CONFIGURE_DEPENDS gpu/*.cu)

# No probe shows that a toolchain can build all the kernels. So a backend that nobody asked for is built while
# installing, where a failure can be left out and explained.
function(strata_install_backend vendor choice)
  string(TOUPPER "${choice}" choice)
  if(NOT choice STREQUAL AUTO)
    strata_install(strata-${vendor})
    return()
  endif()
  set_target_properties(strata-${vendor} PROPERTIES EXCLUDE_FROM_ALL ON)
  install(CODE "execute_process(COMMAND [[${Python_EXECUTABLE}]] -B [[${PROJECT_SOURCE_DIR}/tools/try_building.py]]
                  [[${CMAKE_COMMAND}]] [[${PROJECT_BINARY_DIR}]] ${vendor} COMMAND_ERROR_IS_FATAL ANY)")
  strata_install(strata-${vendor} OPTIONAL)
endfunction()

# Each build compiles the sources through names of its own, since a source's language holds for all targets.
function(strata_gpu_build name extension)
  foreach(source ${gpu_sources})
    cmake_path(GET source STEM stem)
    list(APPEND sources ${PROJECT_BINARY_DIR}/${name}/${stem}.${extension})
    file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/${name}/${stem}.${extension}
         CONTENT "#define STRATA_GPU\n#include \"${source}\"\n")
  endforeach()
  strata_library(strata-${name} ${sources} ${os_sources} ${ARGN})
endfunction()

set(nvcc_flags --expt-relaxed-constexpr --fmad=false -Xcompiler=-fno-strict-aliasing)
if(cuda_targets AND WIN32)
  include(gpu/cuda_for_windows.cmake)
elseif(cuda_targets)
  set(CMAKE_CUDA_COMPILER ${cuda_compiler})
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES ${cuda_architectures})
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static) # it finds the driver by name, so the library links to neither
  enable_language(CUDA)
  strata_gpu_build(cuda cu)
  target_compile_options(strata-cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
  strata_install_backend(cuda "${STRATA_CUDA}")
endif()

# clang is called directly: CMake's own HIP support needs files that the core of AMD's wheels lacks.
# Its code objects are of version 5, since HIP before 6.4 cannot load the later one that it would choose.
# In device code it ignores the attribute that exports from a DLL.
# It declines to unroll some loops in part, which is harmless; .ci/inspect_hip.py catches those that matter.
if(hip_targets)
  list(JOIN hip_targets "," targets)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/hip)
  foreach(source ${gpu_sources})
    cmake_path(GET source STEM stem)
    set(object ${PROJECT_BINARY_DIR}/hip/${stem}.o)
    list(APPEND hip_objects ${object})
    set(own_flags "")
    if(stem STREQUAL matmul_few) # the vectorizer would double its time; others spill without it
      set(own_flags -fno-slp-vectorize)
    endif()
    set(architectures ${targets})
    if(stem MATCHES "^(backend|dense_layout|fusion|matmul_bytes|matmul_unpacked|matvec_bytes|memory|properties|routed_layout)$") # these have no kernels, so one target will do
      list(GET hip_targets 0 architectures)
    endif()
    add_custom_command(
      OUTPUT ${object}
      COMMAND ${hip_compiler} ${hip_flags} --offload-arch=${architectures} -std=c++20 -O3 ${system_clang_flags}
              ${kernel_flags} -Wno-pass-failed -Wno-ignored-attributes -mcode-object-version=5 ${own_flags}
              -DNDEBUG -DSTRATA_GPU -DSTRATA_TARGETS="${targets}" -I${PROJECT_SOURCE_DIR}
              -I${PROJECT_SOURCE_DIR}/include -I${generated} -MD -MF ${object}.d -c ${source} -o ${object}
      DEPENDS ${source} generate
      DEPFILE ${object}.d
      VERBATIM COMMAND_EXPAND_LISTS)
  endforeach()
  strata_library(strata-hip ${hip_objects} gpu/vendor/hip_loader.cpp ${os_sources})
  target_compile_definitions(strata-hip PRIVATE __HIP_PLATFORM_AMD__)
  target_include_directories(strata-hip SYSTEM PRIVATE ${hip_headers})
  target_link_options(strata-hip PRIVATE ${no_undefined}) # hip_loader.cpp must forward every call
  set_target_properties(strata-hip PROPERTIES INSTALL_RPATH "${hip_runtime_folder}") # one more place to look
  strata_install_backend(hip "${STRATA_HIP}")
endif()

install(FILES ${generated}/gpus.json DESTINATION ${package})

foreach(family ${STRATA_SIMT})
  set(shim ${PROJECT_SOURCE_DIR}/../tests/native/simt)
  strata_gpu_build(simt${family} cpp ${shim}/simt.cpp ${shim}/runtime.cpp ${shim}/memory.cpp)
  target_include_directories(strata-simt${family} PRIVATE ${shim})
  target_compile_definitions(strata-simt${family} PRIVATE STRATA_SIMT=${family})
  target_compile_options(strata-simt${family} PRIVATE -O1 -mavx2 -mfma -mf16c)
  target_precompile_headers(strata-simt${family} PRIVATE ${shim}/standard.h)
endforeach()
