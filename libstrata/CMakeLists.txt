cmake_minimum_required(VERSION 3.26) # for C++20 under nvcc
project(strata LANGUAGES CXX)

option(STRATA_WERROR "Treat warnings as errors" OFF)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

# Each system has a folder in base/.
if(WIN32)
  set(system windows)
else()
  set(system linux)
endif()
include(base/${system}/system.cmake)
file(GLOB os_sources CONFIGURE_DEPENDS base/os.cpp base/machine.cpp base/${system}/*.cpp)

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)

set(headers ${PROJECT_SOURCE_DIR}/include/strata.h ${PROJECT_SOURCE_DIR}/include/strata_backend.h)
set(generated ${PROJECT_BINARY_DIR}/generated)
add_custom_command(
  OUTPUT ${generated}/codebooks.h ${generated}/__init__.py
  COMMAND Python::Interpreter ${PROJECT_SOURCE_DIR}/tools/generate.py ${PROJECT_SOURCE_DIR}/include ${generated}
  DEPENDS tools/generate.py ${headers})
add_custom_target(generate DEPENDS ${generated}/codebooks.h)

# The libraries are a package of their own, so `import strata` also works from the root of a clone.
set(package _strata_native)
install(FILES ${generated}/__init__.py DESTINATION ${package})
install(FILES ${headers} DESTINATION ${package}/include)

# Kernels fuse multiply-adds by hand: left to the compiler, a row's rounding would depend on its batch.
set(kernel_flags -Wall -Wextra $<$<BOOL:${STRATA_WERROR}>:-Werror> -ffp-contract=off -fno-math-errno
                 -fno-strict-aliasing)

function(strata_library name)
  add_library(${name} SHARED ${ARGN} quant/decode.cpp)
  add_dependencies(${name} generate)
  set_target_properties(${name} PROPERTIES PREFIX lib)
  target_include_directories(${name} PRIVATE . include ${generated})
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${kernel_flags}>")
  target_link_options(${name} PRIVATE ${system_link_flags})
  target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
endfunction()

function(strata_install name)
  install(TARGETS ${name} ${shared_library} DESTINATION ${package} ${ARGN})
endfunction()

file(GLOB engine_sources CONFIGURE_DEPENDS engine/*.cpp offload/*.cpp program/*.cpp base/*.cpp)
strata_library(strata ${engine_sources} ${os_sources} quant/encode.cpp)
# Compiling these together takes a third of the time. The system's headers keep their macros to themselves.
set_target_properties(strata PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 20)
set_source_files_properties(${os_sources} quant/decode.cpp quant/encode.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
install(TARGETS strata DESTINATION ${package}) # on Windows, with the import library for C programs

# One library for each instruction set, so that no code of a build is even loaded on a CPU that lacks it.
file(GLOB cpu_sources CONFIGURE_DEPENDS cpu/*.cpp)
function(strata_cpu_build name)
  strata_library(strata-cpu-${name} ${cpu_sources})
  target_compile_options(strata-cpu-${name} PRIVATE ${ARGN})
  strata_install(strata-cpu-${name})
endfunction()

strata_cpu_build(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mbmi -mbmi2 -mtune=haswell)
  strata_cpu_build(avx2 ${avx2})
  strata_cpu_build(avxvnni ${avx2} -mavxvnni)
  strata_cpu_build(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  strata_cpu_build(neon -march=armv8.2-a+dotprod)
endif()

include(gpu/gpu.cmake)
