# The CUDA backend for Windows, built on Linux. nvcc compiles the kernels just as it does for Linux. Its host
# code needs Microsoft's compiler, so clang compiles that, and it runs on NVIDIA's own runtime.
if(NOT EXISTS "${STRATA_CUDA_RUNTIME}")
  message(FATAL_ERROR "The CUDA backend for Windows needs STRATA_CUDA_RUNTIME, the path of cudart64_*.dll")
endif()

foreach(architecture ${cuda_architectures})
  string(REGEX REPLACE "(.*)-real" "--generate-code=arch=compute_\\1,code=sm_\\1" code ${architecture})
  string(REGEX REPLACE "(.*)-virtual" "--generate-code=arch=compute_\\1,code=compute_\\1" code ${code})
  list(APPEND nvcc_flags ${code})
endforeach()
set(common -std=c++20 -O3 -DNDEBUG -DSTRATA_GPU -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include -I${generated})
set(tool ${PROJECT_SOURCE_DIR}/tools/cuda_host_code.py)

foreach(source ${gpu_sources})
  cmake_path(GET source STEM stem)
  set(folder ${PROJECT_BINARY_DIR}/cuda/${stem})
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(
    OUTPUT ${folder}/kernels.fatbin
    COMMAND ${cuda_compiler} ${common} ${nvcc_flags} --keep --keep-dir ${folder} -MD -MF ${folder}/kernels.d --fatbin
            ${source} -o ${folder}/kernels.fatbin
    DEPENDS ${source} generate
    DEPFILE ${folder}/kernels.d
    VERBATIM)
  add_custom_command(
    OUTPUT ${folder}/host.o
    COMMAND Python::Interpreter ${tool} ${source} ${folder} ${CMAKE_CXX_COMPILER} ${system_clang_flags} --
            --cuda-path=${cuda_root} ${common} ${kernel_flags}
    DEPENDS ${folder}/kernels.fatbin ${tool}
    VERBATIM COMMAND_EXPAND_LISTS)
  list(APPEND cuda_objects ${folder}/host.o)
endforeach()

strata_library(strata-cuda ${cuda_objects} ${os_sources})
target_link_libraries(strata-cuda PRIVATE ${STRATA_CUDA_RUNTIME})
strata_install(strata-cuda)
install(FILES ${STRATA_CUDA_RUNTIME} DESTINATION ${package})
